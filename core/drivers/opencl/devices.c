// Lists OpenCL's devices. The library is either a loader or a vendor's own driver, which then needs no loader at all.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/system.h"
#include "drivers/opencl/objects.h"

enum { MAX_PLATFORMS = 16, MAX_DEVICES = 64, MAX_KERNEL_ARGUMENTS = 128, AMD = 0x1002, NVIDIA = 0x10DE };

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
  else if (get_number(device, CL_DEVICE_VENDOR_ID) == AMD &&
           !get_info(device->id, CL_DEVICE_TOPOLOGY_AMD, sizeof amd, &amd, NULL) && amd.type == 1)
    snprintf(facts->location, sizeof facts->location, "0000:%02x:%02x.%x", amd.bus, amd.device, amd.function);
}

static void add_features(const DriverDevice *device, const char *extensions, DeviceFacts *facts) {
  add_feature(facts, "%s vendor=%d", extensions, (int)get_number(device, CL_DEVICE_VENDOR_ID));
  if (get_number(device, CL_DEVICE_SINGLE_FP_CONFIG) & CL_FP_FMA) add_feature(facts, "fma");
  if (strstr(extensions, "cl_nv_device_attribute_query"))
    add_feature(facts, "sm=%d%d", (int)get_number(device, CL_DEVICE_COMPUTE_CAPABILITY_MAJOR_NV),
                (int)get_number(device, CL_DEVICE_COMPUTE_CAPABILITY_MINOR_NV));
  if (strstr(extensions, "cl_amd_device_attribute_query")) {
    add_feature(facts, "wavefront=%d", (int)get_number(device, CL_DEVICE_WAVEFRONT_WIDTH_AMD));
    COPY_TEXT(facts->board, device->cl.GetDeviceInfo, device->id, CL_DEVICE_BOARD_NAME_AMD);
  }
  if (strstr(extensions, "cl_intel_device_attribute_query"))
    add_feature(facts, "units_per_core=%d", (int)get_number(device, CL_DEVICE_NUM_EUS_PER_SUB_SLICE_INTEL));
  char *language = get_text(device->cl.GetDeviceInfo, device->id, CL_DEVICE_OPENCL_C_VERSION);
  int major, minor;
  if (sscanf(language, "OpenCL C %d.%d", &major, &minor) == 2) add_feature(facts, "language=%d%d", major, minor);
  free(language);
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
  bool is_cpu = type == CL_DEVICE_TYPE_CPU;
  bool shares_memory = get_number(device, CL_DEVICE_HOST_UNIFIED_MEMORY);
  facts->kind = device->kind = is_cpu ? DEVICE_CPU : shares_memory ? DEVICE_INTEGRATED : DEVICE_DISCRETE;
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
  device->is_nvidia = get_number(device, CL_DEVICE_VENDOR_ID) == NVIDIA && !strcmp(facts->platform, "NVIDIA CUDA");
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

// Apple's driver counts in the kernel's ticks, where the specification asks for nanoseconds.
static void find_timer(void *library, DriverDevice *device) {
  typedef int GetTimebase(void *);
  char *platform = get_text(device->cl.GetPlatformInfo, device->platform, CL_PLATFORM_NAME);
  GetTimebase *get_timebase = (GetTimebase *)library_symbol(library, "mach_timebase_info");
  if (strcmp(platform, "Apple") || !get_timebase || get_timebase(&device->timer))
    device->timer.nanoseconds = device->timer.ticks = 1;
  free(platform);
}

Error *opencl_list_devices(const char *path, DeviceFacts *facts, size_t capacity, size_t *count) {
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
  TRY(opencl_check(status, "clGetPlatformIDs"));
  for (uint32_t p = 0; p < platform_count && p < MAX_PLATFORMS; p++) {
    DriverDevice found = {.platform = platforms[p]};
    TRY(find_functions(library, of_vendor ? *(void ***)platforms[p] : NULL, &found.cl));
    find_timer(library, &found);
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
