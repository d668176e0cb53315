// OpenCL 1.2. `library` is either a loader or a vendor's own driver, which then needs no loader at all.
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/huge_pages.h"
#include "base/system.h"
#include "drivers/driver.h"
#include "drivers/opencl/api.h"

enum { MAX_PLATFORMS = 16, MAX_DEVICES = 64, MAX_KERNEL_ARGUMENTS = 128 };

struct DriverDevice {
  OpenCl cl;
  ClHandle platform, id, context;
  const char *build_options;
  bool is_cpu;
};

struct DriverQueue {
  const OpenCl *cl;
  ClHandle handle;
  ClHandle last_read;  // the event of the last command, if that was a read: it saves a fence its marker
};

struct DriverMemory {
  const OpenCl *cl;
  ClHandle handle;
  uint64_t serial;  // unlike a handle, never used again
};

struct DriverProgram {
  const OpenCl *cl;
  ClHandle handle;
};

struct DriverKernel {
  const OpenCl *cl;
  ClHandle handle;
  uint32_t argument_count;
  uint64_t bound[];  // what each argument was last set to, or 0
};

struct DriverFence {
  const OpenCl *cl;
  ClHandle event;
};

static const struct {
  ClStatus status;
  ErrorCode code;
  const char *meaning;
} failures[] = {
    {CL_DEVICE_NOT_AVAILABLE, ERROR_UNAVAILABLE, "the device is not available"},
    {CL_MEM_OBJECT_ALLOCATION_FAILURE, ERROR_RESOURCE_EXHAUSTED, "the device is out of memory"},
    {CL_OUT_OF_RESOURCES, ERROR_RESOURCE_EXHAUSTED, "the device is out of resources"},
    {CL_OUT_OF_HOST_MEMORY, ERROR_RESOURCE_EXHAUSTED, "the host is out of memory"},
    {CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST, ERROR_UNAVAILABLE, "a command failed on the device"},
    {CL_INVALID_COMMAND_QUEUE, ERROR_UNAVAILABLE, "the device was reset"},
    {CL_INVALID_KERNEL_NAME, ERROR_INVALID_ARGUMENT, "the source has no kernel of that name"},
    {CL_INVALID_ARG_SIZE, ERROR_INVALID_ARGUMENT, "a kernel's argument has another type"},
    {CL_INVALID_WORK_GROUP_SIZE, ERROR_INVALID_ARGUMENT, "the work-group does not suit this kernel"},
    {CL_INVALID_BUFFER_SIZE, ERROR_RESOURCE_EXHAUSTED, "the buffer is too large"},
};

static Error *check(ClStatus status, const char *call) {
  if (!status) return NULL;
  for (size_t i = 0; i < sizeof failures / sizeof *failures; i++)
    if (failures[i].status == status)
      return error_new(failures[i].code, "%s failed with OpenCL error %d: %s.", call, status, failures[i].meaning);
  return error_new(ERROR_INTERNAL, "%s failed with OpenCL error %d.", call, status);
}

// Listing devices

// The caller frees the result, which is empty if the driver does not know the answer.
static char *get_text(ClGetInfo *get_info, ClHandle object, uint32_t what) {
  size_t size = 0;
  if (get_info(object, what, 0, NULL, &size)) size = 0;
  char *text = NEW_ARRAY(char, size + 1);
  if (size) get_info(object, what, size, text, NULL);
  return text;
}

static void copy_text(char *target, size_t capacity, ClGetInfo *get_info, ClHandle object, uint32_t what) {
  char *text = get_text(get_info, object, what);
  snprintf(target, capacity, "%s", text);
  free(text);
}
#define COPY_TEXT(target, ...) copy_text(target, sizeof target, __VA_ARGS__)

// Numbers have 4 or 8 bytes, and every host that we run on is little-endian.
static int64_t get_number(const DriverDevice *device, uint32_t what) {
  int64_t number = 0;
  return device->cl.GetDeviceInfo(device->id, what, sizeof number, &number, NULL) ? 0 : number;
}

static void locate(const DriverDevice *device, const char *extensions, DeviceFacts *facts) {
  ClGetInfo *get_info = device->cl.GetDeviceInfo;
  uint32_t pci[4];
  struct {
    uint32_t type;  // 1 for PCIe
    uint8_t unused[17], bus, device, function;
  } amd;
  if (strstr(extensions, "cl_khr_pci_bus_info") &&
      !get_info(device->id, CL_DEVICE_PCI_BUS_INFO_KHR, sizeof pci, pci, NULL))
    snprintf(facts->location, sizeof facts->location, "%04x:%02x:%02x.%x", pci[0], pci[1], pci[2], pci[3]);
  else if (strstr(extensions, "cl_amd_device_attribute_query") &&
           !get_info(device->id, CL_DEVICE_TOPOLOGY_AMD, sizeof amd, &amd, NULL) && amd.type == 1)
    snprintf(facts->location, sizeof facts->location, "0000:%02x:%02x.%x", amd.bus, amd.device, amd.function);
}

static void add_features(const DriverDevice *device, const char *extensions, DeviceFacts *facts) {
  add_feature(facts, "%s vendor=%d", extensions, (int)get_number(device, CL_DEVICE_VENDOR_ID));
  if (get_number(device, CL_DEVICE_SINGLE_FP_CONFIG) & CL_FP_FMA) add_feature(facts, "fma");
  if (strstr(extensions, "cl_nv_device_attribute_query"))
    add_feature(facts, "sm=%d%d", (int)get_number(device, CL_DEVICE_COMPUTE_CAPABILITY_MAJOR_NV),
                (int)get_number(device, CL_DEVICE_COMPUTE_CAPABILITY_MINOR_NV));
  if (strstr(extensions, "cl_amd_device_attribute_query"))
    add_feature(facts, "wavefront=%d", (int)get_number(device, CL_DEVICE_WAVEFRONT_WIDTH_AMD));
  size_t widths[16], size;
  if (strstr(extensions, "cl_intel_required_subgroup_size") &&
      !device->cl.GetDeviceInfo(device->id, CL_DEVICE_SUB_GROUP_SIZES_INTEL, sizeof widths, widths, &size))
    for (size_t i = 0; i < size / sizeof *widths; i++) add_feature(facts, "subgroup=%zu", widths[i]);
}

static void describe(DriverDevice *device, DeviceFacts *facts) {
  ClGetInfo *get_info = device->cl.GetDeviceInfo;
  facts->device = device;
  COPY_TEXT(facts->name, get_info, device->id, CL_DEVICE_NAME);
  COPY_TEXT(facts->vendor, get_info, device->id, CL_DEVICE_VENDOR);
  COPY_TEXT(facts->driver_version, get_info, device->id, CL_DRIVER_VERSION);
  COPY_TEXT(facts->platform, device->cl.GetPlatformInfo, device->platform, CL_PLATFORM_NAME);

  // A simulator claims to be of every type, and is there to stand in for a GPU.
  int64_t type = get_number(device, CL_DEVICE_TYPE) & (CL_DEVICE_TYPE_CPU | CL_DEVICE_TYPE_GPU);
  bool is_cpu = device->is_cpu = type == CL_DEVICE_TYPE_CPU;
  bool shares_memory = get_number(device, CL_DEVICE_HOST_UNIFIED_MEMORY);
  facts->kind = is_cpu ? DEVICE_CPU : shares_memory ? DEVICE_INTEGRATED : DEVICE_DISCRETE;
  facts->compute_units = get_number(device, CL_DEVICE_MAX_COMPUTE_UNITS);
  facts->max_group_size = get_number(device, CL_DEVICE_MAX_WORK_GROUP_SIZE);
  facts->local_memory_bytes = get_number(device, CL_DEVICE_LOCAL_MEM_SIZE);
  facts->memory_bytes = get_number(device, CL_DEVICE_GLOBAL_MEM_SIZE);
  facts->max_buffer_bytes = get_number(device, CL_DEVICE_MAX_MEM_ALLOC_SIZE);
  int64_t arguments = get_number(device, CL_DEVICE_MAX_PARAMETER_SIZE) / 8;
  facts->max_kernel_arguments = arguments < MAX_KERNEL_ARGUMENTS ? arguments : MAX_KERNEL_ARGUMENTS;
  facts->vector_lanes = is_cpu ? get_number(device, CL_DEVICE_NATIVE_VECTOR_WIDTH_FLOAT) : 1;
  facts->exact_divide_sqrt = !!(get_number(device, CL_DEVICE_SINGLE_FP_CONFIG) & CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT);
  // -w, since some drivers print their warnings to the user's terminal.
  device->build_options = facts->exact_divide_sqrt ? "-w -cl-fp32-correctly-rounded-divide-sqrt" : "-w";

  char *extensions = get_text(get_info, device->id, CL_DEVICE_EXTENSIONS);
  facts->has_f64 = strstr(extensions, "cl_khr_fp64") != NULL;
  facts->has_f16 = strstr(extensions, "cl_khr_fp16") != NULL;
  locate(device, extensions, facts);
  add_features(device, extensions, facts);
  free(extensions);
}

// A loader exports every function. A vendor's driver keeps them in a table that each of its objects points to.
static Error *find_functions(void *library, void **table, OpenCl *cl) {
#define FIND_FUNCTION(place, Result, name, ...)                                                    \
  cl->name = (Result(*)(__VA_ARGS__))(table ? table[place] : library_symbol(library, "cl" #name)); \
  if (!cl->name) return error_new(ERROR_NOT_FOUND, "cl" #name " is missing: OpenCL 1.2 or later is needed");
  OPENCL_FUNCTIONS(FIND_FUNCTION)
#undef FIND_FUNCTION
  return NULL;
}

static Error *list_devices(const char *path, DeviceFacts *facts, size_t capacity, size_t *count) {
  typedef void *GetExtension(const char *);
  typedef ClStatus GetPlatforms(uint32_t, ClHandle *, uint32_t *);
  void *library;
  TRY(library_open(path, &library));
  GetExtension *get_extension = (GetExtension *)library_symbol(library, "clGetExtensionFunctionAddress");
  void *of_vendor = get_extension ? get_extension("clIcdGetPlatformIDsKHR") : NULL;
  GetPlatforms *get_platforms = (GetPlatforms *)(of_vendor ? of_vendor : library_symbol(library, "clGetPlatformIDs"));
  if (!get_platforms) return error_new(ERROR_NOT_FOUND, "%s is not an OpenCL driver", path);

  ClHandle platforms[MAX_PLATFORMS], ids[MAX_DEVICES];
  uint32_t platform_count = 0;
  ClStatus status = get_platforms(MAX_PLATFORMS, platforms, &platform_count);
  if (status == CL_PLATFORM_NOT_FOUND_KHR) return NULL;
  TRY(check(status, "clGetPlatformIDs"));
  for (uint32_t p = 0; p < platform_count && p < MAX_PLATFORMS; p++) {
    DriverDevice found = {.platform = platforms[p]};
    TRY(find_functions(library, of_vendor ? *(void ***)platforms[p] : NULL, &found.cl));
    uint32_t id_count = 0;
    if (found.cl.GetDeviceIDs(platforms[p], CL_DEVICE_TYPE_CPU | CL_DEVICE_TYPE_GPU, MAX_DEVICES, ids, &id_count))
      continue;
    for (uint32_t d = 0; d < id_count && d < MAX_DEVICES && *count < capacity; d++) {
      found.id = ids[d];
      if (!get_number(&found, CL_DEVICE_COMPILER_AVAILABLE)) continue;
      describe(memcpy(NEW(DriverDevice), &found, sizeof found), &facts[(*count)++]);
    }
  }
  return NULL;
}

// Contexts, queues and memory

static Error *open_device(DriverDevice *device) {
  ClStatus status;
  intptr_t properties[] = {CL_CONTEXT_PLATFORM, (intptr_t)device->platform, 0};
  device->context = device->cl.CreateContext(properties, 1, &device->id, NULL, NULL, &status);
  return check(status, "clCreateContext");
}

static Error *create_queue(DriverDevice *device, bool timed, DriverQueue **queue) {
  ClStatus status;
  uint64_t properties = timed ? CL_QUEUE_PROFILING_ENABLE : 0;
  ClHandle handle = device->cl.CreateCommandQueue(device->context, device->id, properties, &status);
  TRY(check(status, "clCreateCommandQueue"));
  *queue = NEW(DriverQueue);
  **queue = (DriverQueue){.cl = &device->cl, .handle = handle};
  return NULL;
}

// The queue's handle, for a command that will come after any earlier read.
static ClHandle next_command(DriverQueue *queue) {
  if (queue->last_read) queue->cl->ReleaseEvent(queue->last_read);
  queue->last_read = NULL;
  return queue->handle;
}

static void destroy_queue(DriverQueue *queue) {
  queue->cl->ReleaseCommandQueue(next_command(queue));
  free(queue);
}

static void free_pages(ClHandle buffer, void *pages) {
  (void)buffer;
  huge_pages_free(pages);
}

static Error *allocate(DriverDevice *device, size_t size, DriverMemory **memory) {
  static atomic_uint_fast64_t serials;
  ClStatus status;
  void *pages = device->is_cpu ? huge_pages_allocate(size) : NULL;
  uint64_t flags = CL_MEM_READ_WRITE | (pages ? CL_MEM_USE_HOST_PTR : 0);
  ClHandle handle = device->cl.CreateBuffer(device->context, flags, size, pages, &status);
  if (pages && status) huge_pages_free(pages);
  else if (pages) device->cl.SetMemObjectDestructorCallback(handle, free_pages, pages);
  TRY(check(status, "clCreateBuffer"));
  *memory = NEW(DriverMemory);
  **memory = (DriverMemory){&device->cl, handle, ++serials};
  return NULL;
}

static void free_memory(DriverMemory *memory) {
  memory->cl->ReleaseMemObject(memory->handle);
  free(memory);
}

// Programs and kernels

static Error *build_failure(DriverDevice *device, ClHandle program, ClStatus status) {
  size_t size = 0;
  device->cl.GetProgramBuildInfo(program, device->id, CL_PROGRAM_BUILD_LOG, 0, NULL, &size);
  char *log = NEW_ARRAY(char, size + 1);
  if (size) device->cl.GetProgramBuildInfo(program, device->id, CL_PROGRAM_BUILD_LOG, size, log, NULL);
  Error *error = error_new(ERROR_INVALID_ARGUMENT, "clBuildProgram failed with OpenCL error %d:\n%s", status, log);
  free(log);
  return error;
}

static Error *build(DriverDevice *device, const DriverSource *source, DriverProgram **program) {
  DriverSource given = *source;
  const OpenCl *cl = &device->cl;
  ClStatus status;
  ClHandle handle = given.binary ? cl->CreateProgramWithBinary(device->context, 1, &device->id, &given.binary_size,
                                                               &given.binary, NULL, &status)
                                 : cl->CreateProgramWithSource(device->context, 1, &given.code, NULL, &status);
  TRY(check(status, "clCreateProgram"));
  char options[128];
  snprintf(options, sizeof options, "%s%s", device->build_options, given.optimises ? "" : " -cl-opt-disable");
  status = cl->BuildProgram(handle, 1, &device->id, options, NULL, NULL);
  if (status) {
    Error *error = build_failure(device, handle, status);
    cl->ReleaseProgram(handle);
    return error;
  }
  *program = NEW(DriverProgram);
  **program = (DriverProgram){cl, handle};
  return NULL;
}

static Error *get_binary(DriverProgram *program, void **binary, size_t *size) {
  ClGetInfo *get_info = program->cl->GetProgramInfo;
  TRY(check(get_info(program->handle, CL_PROGRAM_BINARY_SIZES, sizeof *size, size, NULL), "clGetProgramInfo"));
  *binary = NEW_ARRAY(char, *size);
  ClStatus status = get_info(program->handle, CL_PROGRAM_BINARIES, sizeof *binary, binary, NULL);
  if (status) free(*binary);
  return check(status, "clGetProgramInfo");
}

static void destroy_program(DriverProgram *program) {
  program->cl->ReleaseProgram(program->handle);
  free(program);
}

static Error *create_kernel(DriverProgram *program, const char *name, DriverKernel **kernel) {
  ClStatus status;
  ClHandle handle = program->cl->CreateKernel(program->handle, name, &status);
  TRY(check(status, "clCreateKernel"));
  uint32_t count = 0;
  program->cl->GetKernelInfo(handle, CL_KERNEL_NUM_ARGS, sizeof count, &count, NULL);
  *kernel = new_zeroed(1, sizeof(DriverKernel) + count * sizeof(uint64_t));
  **kernel = (DriverKernel){program->cl, handle, count};
  return NULL;
}

static void destroy_kernel(DriverKernel *kernel) {
  kernel->cl->ReleaseKernel(kernel->handle);
  free(kernel);
}

// Commands

static Error *enqueue_write(DriverQueue *queue, DriverMemory *target, size_t offset, const void *host, size_t size) {
  return check(queue->cl->EnqueueWriteBuffer(next_command(queue), target->handle, 0, offset, size, host, 0, NULL, NULL),
               "clEnqueueWriteBuffer");
}

static Error *enqueue_read(DriverQueue *queue, DriverMemory *source, size_t offset, void *host, size_t size) {
  ClHandle handle = next_command(queue);
  return check(queue->cl->EnqueueReadBuffer(handle, source->handle, 0, offset, size, host, 0, NULL, &queue->last_read),
               "clEnqueueReadBuffer");
}

static Error *enqueue_copy(DriverQueue *queue, DriverMemory *target, size_t target_offset, DriverMemory *source,
                           size_t source_offset, size_t size) {
  return check(queue->cl->EnqueueCopyBuffer(next_command(queue), source->handle, target->handle, source_offset,
                                            target_offset, size, 0, NULL, NULL),
               "clEnqueueCopyBuffer");
}

static Error *bind(DriverKernel *kernel, size_t index, uint64_t identity, const void *value, size_t size) {
  if (kernel->bound[index] == identity) return NULL;
  ClStatus status = kernel->cl->SetKernelArg(kernel->handle, (uint32_t)index, size, value);
  kernel->bound[index] = status ? 0 : identity;
  return check(status, "clSetKernelArg");
}

static Error *enqueue_kernel(DriverQueue *queue, const DriverLaunch *launch, ClHandle *event) {
  DriverKernel *kernel = launch->kernel;
  if (launch->buffer_count + launch->scalar_count != kernel->argument_count)
    return error_new(ERROR_INVALID_ARGUMENT, "The kernel takes %u arguments and was given %zu.", kernel->argument_count,
                     launch->buffer_count + launch->scalar_count);
  for (size_t i = 0; i < launch->buffer_count; i++)
    TRY(bind(kernel, i, launch->buffers[i]->serial, &launch->buffers[i]->handle, sizeof(ClHandle)));
  for (size_t i = 0; i < launch->scalar_count; i++) {
    uint64_t identity = UINT64_C(1) << 63 | (uint32_t)launch->scalars[i];
    TRY(bind(kernel, launch->buffer_count + i, identity, &launch->scalars[i], sizeof(int32_t)));
  }
  size_t items[3];
  for (size_t axis = 0; axis < 3; axis++) items[axis] = launch->groups[axis] * launch->group_size[axis];
  return check(queue->cl->EnqueueNDRangeKernel(next_command(queue), kernel->handle, 3, NULL, items, launch->group_size,
                                               0, NULL, event),
               "clEnqueueNDRangeKernel");
}

static Error *launch(DriverQueue *queue, const DriverLaunch *launch) { return enqueue_kernel(queue, launch, NULL); }

static Error *timed_launch(DriverQueue *queue, const DriverLaunch *launch, int64_t *nanoseconds) {
  const OpenCl *cl = queue->cl;
  ClHandle event;
  TRY(enqueue_kernel(queue, launch, &event));
  int64_t start = 0, end = 0;
  ClStatus status = cl->WaitForEvents(1, &event);
  if (!status) status = cl->GetEventProfilingInfo(event, CL_PROFILING_COMMAND_START, sizeof start, &start, NULL);
  if (!status) status = cl->GetEventProfilingInfo(event, CL_PROFILING_COMMAND_END, sizeof end, &end, NULL);
  cl->ReleaseEvent(event);
  *nanoseconds = end - start;
  return check(status, "Timing a kernel");
}

static Error *flush(DriverQueue *queue) { return check(queue->cl->Flush(queue->handle), "clFlush"); }

static Error *place_fence(DriverQueue *queue, DriverFence **fence) {
  if (!queue->last_read)
    TRY(check(queue->cl->EnqueueMarkerWithWaitList(queue->handle, 0, NULL, &queue->last_read), "clEnqueueMarker"));
  TRY(flush(queue));
  *fence = NEW(DriverFence);
  **fence = (DriverFence){queue->cl, queue->last_read};
  queue->last_read = NULL;
  return NULL;
}

static Error *wait_for_fence(DriverFence *fence) {
  ClStatus status = fence->cl->WaitForEvents(1, &fence->event);
  fence->cl->ReleaseEvent(fence->event);
  free(fence);
  return check(status, "clWaitForEvents");
}

const Driver opencl_driver = {
    .api = "opencl",
    .list_devices = list_devices,
    .open_device = open_device,
    .create_queue = create_queue,
    .destroy_queue = destroy_queue,
    .allocate = allocate,
    .free = free_memory,
    .build = build,
    .get_binary = get_binary,
    .destroy_program = destroy_program,
    .create_kernel = create_kernel,
    .destroy_kernel = destroy_kernel,
    .write = enqueue_write,
    .read = enqueue_read,
    .copy = enqueue_copy,
    .launch = launch,
    .timed_launch = timed_launch,
    .flush = flush,
    .fence = place_fence,
    .wait = wait_for_fence,
};
