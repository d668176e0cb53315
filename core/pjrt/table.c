// The function table that jaxlib is given.
#include "base/system.h"
#include "pjrt/abi.h"
#include "replay/device.h"

// Every entry point in the table's order, and whether we answer it. Some that we do use a device, or free its memory.
#define ENTRY_POINTS(YES, USES, FREES, NO) \
  YES(Error_Destroy) YES(Error_Message) YES(Error_GetCode) YES(Plugin_Initialize) YES(Plugin_Attributes) \
  YES(Event_Destroy) YES(Event_IsReady) YES(Event_Error) YES(Event_Await) YES(Event_OnReady) YES(Client_Create) \
  FREES(Client_Destroy) YES(Client_PlatformName) YES(Client_ProcessIndex) YES(Client_PlatformVersion) \
  YES(Client_Devices) YES(Client_AddressableDevices) YES(Client_LookupDevice) YES(Client_LookupAddressableDevice) \
  YES(Client_AddressableMemories) USES(Client_Compile) YES(Client_DefaultDeviceAssignment) \
  USES(Client_BufferFromHostBuffer) YES(DeviceDescription_Id) YES(DeviceDescription_ProcessIndex) \
  YES(DeviceDescription_Attributes) YES(DeviceDescription_Kind) YES(DeviceDescription_DebugString) \
  YES(DeviceDescription_ToString) YES(Device_GetDescription) YES(Device_IsAddressable) YES(Device_LocalHardwareId) \
  YES(Device_AddressableMemories) YES(Device_DefaultMemory) YES(Device_MemoryStats) YES(Memory_Id) YES(Memory_Kind) \
  YES(Memory_DebugString) YES(Memory_ToString) YES(Memory_AddressableByDevices) FREES(Executable_Destroy) \
  YES(Executable_Name) YES(Executable_NumReplicas) YES(Executable_NumPartitions) YES(Executable_NumOutputs) \
  YES(Executable_SizeOfGeneratedCodeInBytes) YES(Executable_GetCostAnalysis) YES(Executable_OutputMemoryKinds) \
  YES(Executable_OptimizedProgram) YES(Executable_Serialize) FREES(LoadedExecutable_Destroy) \
  YES(LoadedExecutable_GetExecutable) YES(LoadedExecutable_AddressableDevices) FREES(LoadedExecutable_Delete) \
  YES(LoadedExecutable_IsDeleted) USES(LoadedExecutable_Execute) USES(Executable_DeserializeAndLoad) \
  YES(LoadedExecutable_Fingerprint) FREES(Buffer_Destroy) YES(Buffer_ElementType) YES(Buffer_Dimensions) \
  YES(Buffer_UnpaddedDimensions) YES(Buffer_DynamicDimensionIndices) NO(Buffer_GetMemoryLayout) \
  YES(Buffer_OnDeviceSizeInBytes) YES(Buffer_Device) YES(Buffer_Memory) FREES(Buffer_Delete) YES(Buffer_IsDeleted) \
  USES(Buffer_CopyToDevice) USES(Buffer_ToHostBuffer) YES(Buffer_IsOnCpu) YES(Buffer_ReadyEvent) \
  YES(Buffer_UnsafePointer) NO(Buffer_IncreaseExternalReferenceCount) NO(Buffer_DecreaseExternalReferenceCount) \
  NO(Buffer_OpaqueDeviceMemoryDataPointer) NO(CopyToDeviceStream_Destroy) NO(CopyToDeviceStream_AddChunk) \
  NO(CopyToDeviceStream_TotalBytes) NO(CopyToDeviceStream_GranuleSize) NO(CopyToDeviceStream_CurrentBytes) \
  NO(TopologyDescription_Create) NO(TopologyDescription_Destroy) NO(TopologyDescription_PlatformName) \
  NO(TopologyDescription_PlatformVersion) NO(TopologyDescription_GetDeviceDescriptions) \
  NO(TopologyDescription_Serialize) NO(TopologyDescription_Attributes) NO(Compile) \
  YES(Executable_OutputElementTypes) YES(Executable_OutputDimensions) USES(Buffer_CopyToMemory) \
  NO(Client_CreateViewOfDeviceBuffer) YES(Executable_Fingerprint) NO(Client_TopologyDescription) \
  YES(Executable_GetCompiledMemoryStats) YES(Memory_Kind_Id) NO(ExecuteContext_Create) NO(ExecuteContext_Destroy) \
  NO(Buffer_CopyRawToHost) NO(AsyncHostToDeviceTransferManager_Destroy) \
  NO(AsyncHostToDeviceTransferManager_TransferData) NO(Client_CreateBuffersForAsyncHostToDevice) \
  NO(AsyncHostToDeviceTransferManager_RetrieveBuffer) NO(AsyncHostToDeviceTransferManager_Device) \
  NO(AsyncHostToDeviceTransferManager_BufferCount) NO(AsyncHostToDeviceTransferManager_BufferSize) \
  NO(AsyncHostToDeviceTransferManager_SetBufferError) NO(AsyncHostToDeviceTransferManager_AddMetadata) \
  NO(Client_DmaMap) NO(Client_DmaUnmap) NO(Client_CreateUninitializedBuffer) YES(Client_UpdateGlobalProcessInfo) \
  NO(TopologyDescription_Deserialize) NO(Client_CreateAliasBuffer) NO(Client_FulfillAliasBuffer) \
  YES(LoadedExecutable_GetDeviceAssignment) NO(Client_CreateErrorBuffer) \
  NO(AsyncHostToDeviceTransferManager_TransferLiteral) NO(Buffer_CopyRawToHostFuture) NO(Device_PoisonExecution) \
  NO(Device_CreateAsyncTrackingEvent) NO(AsyncTrackingEvent_Destroy) YES(Executable_GetCompileOptions) \
  NO(Buffer_DonateWithControlDependency) NO(Event_Create) NO(Event_Set) YES(Device_GetAttributes) NO(Client_Load) \
  YES(LoadedExecutable_AddressableDeviceLogicalIds) NO(Buffer_Bitcast) YES(Error_ForEachPayload) \
  NO(TopologyDescription_Fingerprint) YES(Executable_ParameterMemoryKinds) NO(Device_ClearMemoryStats) \
  NO(TopologyDescription_MakeCanonicalShapeForMemorySpace) NO(TopologyDescription_GetMemorySpaceKindIds)

#define DECLARE(name) PjrtError *pjrt_##name(void *args);
#define REFUSE(name)                                                                             \
  static PjrtError *pjrt_##name(void *args) {                                                    \
    (void)args;                                                                                  \
    return pjrt_error(error_new(ERROR_UNIMPLEMENTED, "anygpu does not support PJRT_" #name ".")); \
  }
// In the child of a fork these would wait for ever, for threads that stayed with the parent.
#define GUARDED(name, instead) \
  DECLARE(name)                \
  static PjrtError *guarded_##name(void *args) { return is_forked_child() ? instead : pjrt_##name(args); }
#define FAIL_IF_FORKED(name) GUARDED(name, pjrt_error(check_not_forked()))
#define SKIP_IF_FORKED(name) GUARDED(name, NULL)
#define LIST_GUARDED(name) guarded_##name,
#define LIST(name) pjrt_##name,
#define ONE(name) +1

ENTRY_POINTS(DECLARE, FAIL_IF_FORKED, SKIP_IF_FORKED, REFUSE)
DECLARE(Executable_ParameterShardings)
DECLARE(Executable_OutputShardings)
DECLARE(Layouts_Destroy)
DECLARE(Layouts_Serialize)
DECLARE(Layouts_Default)
DECLARE(Layouts_OfBuffer)
DECLARE(Layouts_OfResults)
DECLARE(Layouts_OfArguments)
extern const struct ProfilerApi profiler_api;

typedef PjrtError *EntryPoint(void *args);

enum { PROFILER_EXTENSION = 1, LAYOUTS_EXTENSION = 4, SHARDINGS_EXTENSION = 19 };

typedef struct {
  size_t struct_size;
  int type;
  void *next;
} Extension;

static struct {
  Extension base;
  const struct ProfilerApi *api;
  int64_t context_id;
} profiler = {{sizeof profiler, PROFILER_EXTENSION, NULL}, &profiler_api, 0};

static struct {
  Extension base;
  EntryPoint *entry_points[7];
} layouts = {{sizeof layouts, LAYOUTS_EXTENSION, &profiler},
             {pjrt_Layouts_Destroy, pjrt_Layouts_Serialize, pjrt_Layouts_Default, pjrt_Layouts_OfBuffer,
              pjrt_Layouts_Default, pjrt_Layouts_OfResults, pjrt_Layouts_OfArguments}};

static struct {
  Extension base;
  EntryPoint *entry_points[2];
} shardings = {{sizeof shardings, SHARDINGS_EXTENSION, &layouts},
               {pjrt_Executable_ParameterShardings, pjrt_Executable_OutputShardings}};

static const struct {
  PJRT_HEADER;
  struct {
    PJRT_HEADER;
    int major, minor;
  } version;
  EntryPoint *entry_points[ENTRY_POINTS(ONE, ONE, ONE, ONE)];
} api = {sizeof api, &shardings, {sizeof api.version, NULL, 0, 115}, {ENTRY_POINTS(LIST, LIST_GUARDED, LIST_GUARDED, LIST)}};

EXPORT const void *GetPjrtApi(void) { return &api; }
