// An OpenCL driver that passes everything on to $REAL_DRIVER, and fails as a card would when a test says so.
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "drivers/opencl/api.h"

int refused_buffers;   // this many clCreateBuffer calls fail
int refused_launches;  // this many launches find that a buffer has no memory after all
int is_lost;           // every wait reports a failed command
int released_buffers;

static OpenCl real;
static void *table[128];

static ClHandle CreateBuffer(ClHandle context, uint64_t flags, size_t size, void *host, ClStatus *status) {
  if (!refused_buffers) return real.CreateBuffer(context, flags, size, host, status);
  refused_buffers--;
  *status = CL_MEM_OBJECT_ALLOCATION_FAILURE;
  return NULL;
}

static ClStatus ReleaseMemObject(ClHandle buffer) {
  released_buffers++;
  return real.ReleaseMemObject(buffer);
}

static ClStatus EnqueueNDRangeKernel(ClHandle queue, ClHandle kernel, uint32_t axes, const size_t *offset,
                                     const size_t *items, const size_t *group, uint32_t wait_count,
                                     const ClHandle *waits, ClHandle *event) {
  if (!refused_launches) return real.EnqueueNDRangeKernel(queue, kernel, axes, offset, items, group, wait_count, waits, event);
  refused_launches--;
  return CL_MEM_OBJECT_ALLOCATION_FAILURE;
}

static ClStatus WaitForEvents(uint32_t count, const ClHandle *events) {
  ClStatus status = real.WaitForEvents(count, events);
  return is_lost ? CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST : status;
}

static ClStatus get_platforms(uint32_t capacity, ClHandle *platforms, uint32_t *count) {
  void *(*get_extension)(const char *) = dlsym(dlopen(getenv("REAL_DRIVER"), RTLD_LAZY), "clGetExtensionFunctionAddress");
  ClStatus (*get_real_platforms)(uint32_t, ClHandle *, uint32_t *) = get_extension("clIcdGetPlatformIDsKHR");
  ClStatus status = get_real_platforms(capacity, platforms, count);
  memcpy(table, *(void **)platforms[0], sizeof table);
  OpenCl faulty = {.CreateBuffer = CreateBuffer, .ReleaseMemObject = ReleaseMemObject,
                   .EnqueueNDRangeKernel = EnqueueNDRangeKernel, .WaitForEvents = WaitForEvents};
#define REPLACE(place, Result, name, ...) \
  real.name = table[place];               \
  if (faulty.name) table[place] = faulty.name;
  OPENCL_FUNCTIONS(REPLACE)
  *(void **)platforms[0] = table;
  *count = 1;
  return status;
}

void *clGetExtensionFunctionAddress(const char *name) { return strcmp(name, "clIcdGetPlatformIDsKHR") ? NULL : get_platforms; }
