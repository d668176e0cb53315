// The part of OpenCL 1.2 that we use, declared here so that building needs no SDK.
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef void *ClHandle;  // a platform, device, context, queue, buffer, program, kernel or event
typedef int32_t ClStatus;
typedef ClStatus ClGetInfo(ClHandle, uint32_t, size_t, void *, size_t *);

// Each function with its place in a driver's dispatch table (cl_khr_icd), its result and its parameters.
#define OPENCL_FUNCTIONS(F)                                                                                         \
  F(1, ClStatus, GetPlatformInfo, ClHandle, uint32_t, size_t, void *, size_t *)                                     \
  F(2, ClStatus, GetDeviceIDs, ClHandle, uint64_t, uint32_t, ClHandle *, uint32_t *)                                \
  F(3, ClStatus, GetDeviceInfo, ClHandle, uint32_t, size_t, void *, size_t *)                                       \
  F(4, ClHandle, CreateContext, const intptr_t *, uint32_t, const ClHandle *, void *, void *, ClStatus *)           \
  F(9, ClHandle, CreateCommandQueue, ClHandle, ClHandle, uint64_t, ClStatus *)                                      \
  F(11, ClStatus, ReleaseCommandQueue, ClHandle)                                                                    \
  F(14, ClHandle, CreateBuffer, ClHandle, uint64_t, size_t, void *, ClStatus *)                                     \
  F(18, ClStatus, ReleaseMemObject, ClHandle)                                                                       \
  F(26, ClHandle, CreateProgramWithSource, ClHandle, uint32_t, const char **, const size_t *, ClStatus *)           \
  F(27, ClHandle, CreateProgramWithBinary, ClHandle, uint32_t, const ClHandle *, const size_t *, const void **,     \
    ClStatus *, ClStatus *)                                                                                         \
  F(29, ClStatus, ReleaseProgram, ClHandle)                                                                         \
  F(30, ClStatus, BuildProgram, ClHandle, uint32_t, const ClHandle *, const char *, void *, void *)                 \
  F(32, ClStatus, GetProgramInfo, ClHandle, uint32_t, size_t, void *, size_t *)                                     \
  F(33, ClStatus, GetProgramBuildInfo, ClHandle, ClHandle, uint32_t, size_t, void *, size_t *)                      \
  F(34, ClHandle, CreateKernel, ClHandle, const char *, ClStatus *)                                                 \
  F(37, ClStatus, ReleaseKernel, ClHandle)                                                                          \
  F(38, ClStatus, SetKernelArg, ClHandle, uint32_t, size_t, const void *)                                           \
  F(39, ClStatus, GetKernelInfo, ClHandle, uint32_t, size_t, void *, size_t *)                                      \
  F(40, ClStatus, GetKernelWorkGroupInfo, ClHandle, ClHandle, uint32_t, size_t, void *, size_t *)                   \
  F(41, ClStatus, WaitForEvents, uint32_t, const ClHandle *)                                                        \
  F(42, ClStatus, GetEventInfo, ClHandle, uint32_t, size_t, void *, size_t *)                                       \
  F(44, ClStatus, ReleaseEvent, ClHandle)                                                                           \
  F(45, ClStatus, GetEventProfilingInfo, ClHandle, uint32_t, size_t, void *, size_t *)                              \
  F(46, ClStatus, Flush, ClHandle)                                                                                  \
  F(48, ClStatus, EnqueueReadBuffer, ClHandle, ClHandle, uint32_t, size_t, size_t, void *, CL_EVENTS)               \
  F(49, ClStatus, EnqueueWriteBuffer, ClHandle, ClHandle, uint32_t, size_t, size_t, const void *, CL_EVENTS)        \
  F(50, ClStatus, EnqueueCopyBuffer, ClHandle, ClHandle, ClHandle, size_t, size_t, size_t, CL_EVENTS)               \
  F(56, void *, EnqueueMapBuffer, ClHandle, ClHandle, uint32_t, uint64_t, size_t, size_t, CL_EVENTS, ClStatus *)    \
  F(58, ClStatus, EnqueueUnmapMemObject, ClHandle, ClHandle, void *, CL_EVENTS)                                     \
  F(59, ClStatus, EnqueueNDRangeKernel, ClHandle, ClHandle, uint32_t, const size_t *, const size_t *,               \
    const size_t *, CL_EVENTS)                                                                                      \
  F(83, ClStatus, SetMemObjectDestructorCallback, ClHandle, void (*)(ClHandle, void *), void *)                     \
  F(105, ClStatus, EnqueueMarkerWithWaitList, ClHandle, CL_EVENTS)
// How every enqueue ends: the events to wait for, and a place for the command's own.
#define CL_EVENTS uint32_t, const ClHandle *, ClHandle *

typedef struct {
#define DECLARE_FUNCTION(place, Result, name, ...) Result (*name)(__VA_ARGS__);
  OPENCL_FUNCTIONS(DECLARE_FUNCTION)
#undef DECLARE_FUNCTION
} OpenCl;

enum {
  CL_COMPLETE = 0,
  CL_DEVICE_NOT_AVAILABLE = -2,
  CL_MEM_OBJECT_ALLOCATION_FAILURE = -4,
  CL_OUT_OF_RESOURCES = -5,
  CL_OUT_OF_HOST_MEMORY = -6,
  CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST = -14,
  CL_INVALID_COMMAND_QUEUE = -36,
  CL_INVALID_KERNEL_NAME = -46,
  CL_INVALID_ARG_SIZE = -51,
  CL_INVALID_WORK_GROUP_SIZE = -54,
  CL_INVALID_BUFFER_SIZE = -61,
  CL_PLATFORM_NOT_FOUND_KHR = -1001,

  CL_DEVICE_TYPE_CPU = 1 << 1,
  CL_DEVICE_TYPE_GPU = 1 << 2,
  CL_FP_FMA = 1 << 5,
  CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT = 1 << 7,
  CL_QUEUE_PROFILING_ENABLE = 1 << 1,
  CL_MEM_READ_WRITE = 1 << 0,
  CL_MEM_USE_HOST_PTR = 1 << 3,
  CL_MEM_ALLOC_HOST_PTR = 1 << 4,
  CL_MAP_READ = 1 << 0,
  CL_MAP_WRITE = 1 << 1,

  CL_PLATFORM_NAME = 0x0902,
  CL_DEVICE_TYPE = 0x1000,
  CL_DEVICE_VENDOR_ID = 0x1001,
  CL_DEVICE_MAX_COMPUTE_UNITS = 0x1002,
  CL_DEVICE_MAX_WORK_GROUP_SIZE = 0x1004,
  CL_DEVICE_MAX_MEM_ALLOC_SIZE = 0x1010,
  CL_DEVICE_MAX_PARAMETER_SIZE = 0x1017,
  CL_DEVICE_SINGLE_FP_CONFIG = 0x101B,
  CL_DEVICE_GLOBAL_MEM_SIZE = 0x101F,
  CL_DEVICE_LOCAL_MEM_SIZE = 0x1023,
  CL_DEVICE_COMPILER_AVAILABLE = 0x1028,
  CL_DEVICE_NAME = 0x102B,
  CL_DEVICE_VENDOR = 0x102C,
  CL_DRIVER_VERSION = 0x102D,
  CL_DEVICE_EXTENSIONS = 0x1030,
  CL_DEVICE_HOST_UNIFIED_MEMORY = 0x1035,
  CL_DEVICE_NATIVE_VECTOR_WIDTH_FLOAT = 0x103A,
  CL_DEVICE_OPENCL_C_VERSION = 0x103D,
  CL_CONTEXT_PLATFORM = 0x1084,
  CL_PROGRAM_BINARY_SIZES = 0x1165,
  CL_PROGRAM_BINARIES = 0x1166,
  CL_PROGRAM_BUILD_LOG = 0x1183,
  CL_KERNEL_NUM_ARGS = 0x1191,
  CL_KERNEL_WORK_GROUP_SIZE = 0x11B0,
  CL_EVENT_COMMAND_EXECUTION_STATUS = 0x11D3,
  CL_PROFILING_COMMAND_START = 0x1282,
  CL_PROFILING_COMMAND_END = 0x1283,
  CL_DEVICE_COMPUTE_CAPABILITY_MAJOR_NV = 0x4000,
  CL_DEVICE_COMPUTE_CAPABILITY_MINOR_NV = 0x4001,
  CL_DEVICE_TOPOLOGY_AMD = 0x4037,
  CL_DEVICE_BOARD_NAME_AMD = 0x4038,
  CL_DEVICE_WAVEFRONT_WIDTH_AMD = 0x4043,
  CL_DEVICE_SUB_GROUP_SIZES_INTEL = 0x4108,
  CL_DEVICE_PCI_BUS_INFO_KHR = 0x410F,
  CL_DEVICE_NUM_EUS_PER_SUB_SLICE_INTEL = 0x4254,
};
