// Devices, their descriptions and their memory spaces.
#include "pjrt/objects.h"

// jaxlib hangs its own objects on a memory space.
struct UserData {
  const void *key;
  void *data;
  void (*destroy)(void *data);
  UserData *next;
};

const char *const memory_kind_names[] = {"device", "pinned_host", "unpinned_host"};

static Mutex user_data_mutex = MUTEX_INITIALIZER;

static UserData *user_data_entry(Memory *memory, const void *key) {
  UserData **link = &memory->user_data;
  while (*link && (*link)->key != key) link = &(*link)->next;
  if (!*link) (*link = NEW(UserData))->key = key;
  return *link;
}

static void *get_user_data(Memory *memory, const void *key) {
  mutex_lock(&user_data_mutex);
  void *data = user_data_entry(memory, key)->data;
  mutex_unlock(&user_data_mutex);
  return data;
}

static void set_user_data(Memory *memory, const void *key, void *data, void (*destroy)(void *)) {
  mutex_lock(&user_data_mutex);
  UserData *entry = user_data_entry(memory, key), old = *entry;
  entry->data = data;
  entry->destroy = destroy;
  mutex_unlock(&user_data_mutex);
  if (old.destroy) old.destroy(old.data);
}

static const struct {
  PJRT_HEADER;
  size_t instance_size;
  void *(*get_user_data)(Memory *, const void *);
  void (*set_user_data)(Memory *, const void *, void *, void (*)(void *));
} memory_functions = {sizeof memory_functions, NULL, sizeof(Memory), get_user_data, set_user_data};

ClientDevice *client_device_read(Reader *reader) {
  ClientDevice *device = NEW(ClientDevice);
  device->id = (int)read_word(reader);
  device->process_index = (int)read_word(reader);
  device->hardware_id = -1;
  device->kind = read_bytes(reader).data;
  device->label = read_bytes(reader).data;
  device->local = read_pointer(reader);
  for (MemoryKind kind = 0; kind < MEMORY_KINDS; kind++)
    *(device->memories[kind] = NEW(Memory)) = (Memory){&memory_functions, device, NULL, kind};
  return device;
}

PJRT_GETTER(DeviceDescription_Id, ClientDevice, int, self->id)
PJRT_GETTER(DeviceDescription_ProcessIndex, ClientDevice, int, self->process_index)
PJRT_TEXT_GETTER(DeviceDescription_Kind, ClientDevice, self->kind)
PJRT_TEXT_GETTER(DeviceDescription_DebugString, ClientDevice, self->label)
PJRT_TEXT_GETTER(DeviceDescription_ToString, ClientDevice, self->label)

PJRT_ENTRY(DeviceDescription_Attributes, ClientDevice *device; size_t count; const PjrtNamedValue *attributes;) {
  args->count = 0;
  args->attributes = NULL;
  return NULL;
}

static void delete_nothing(void *nothing) { (void)nothing; }

PJRT_ENTRY(Device_GetAttributes, ClientDevice *device; const PjrtNamedValue *attributes; size_t count; void *holder;
           void (*deleter)(void *);) {
  args->attributes = args->holder = NULL;
  args->count = 0;
  args->deleter = delete_nothing;
  return NULL;
}

PJRT_GETTER(Device_GetDescription, ClientDevice, ClientDevice *, self)
PJRT_GETTER(Device_IsAddressable, ClientDevice, bool, self->local != NULL)
PJRT_GETTER(Device_LocalHardwareId, ClientDevice, int, self->hardware_id)
PJRT_GETTER(Device_DefaultMemory, ClientDevice, Memory *, self->memories[MEMORY_DEVICE])
PJRT_ARRAY_GETTER(Device_AddressableMemories, ClientDevice, self->memories, MEMORY_KINDS)

typedef struct {
  int64_t value;
  bool is_set;
} Figure;

PJRT_ENTRY(Device_MemoryStats, ClientDevice *device; int64_t in_use;
           Figure peak_in_use, allocations, largest_allocation, limit, reserved, peak_reserved, reservable,
           largest_free_block, pool, peak_pool, peak_allocated;) {
  if (!args->device->local) return error_new(ERROR_INVALID_ARGUMENT, "%s is on another host.", args->device->label);
  Pool *pool = &args->device->local->pool;
  PoolStatistics statistics = pool_statistics(pool);
  args->in_use = statistics.in_use;
  args->peak_in_use = (Figure){statistics.peak_in_use, true};
  args->allocations = (Figure){statistics.allocations, true};
  args->largest_allocation = (Figure){statistics.largest_allocation, true};
  args->limit = (Figure){pool->limit, true};
  args->reserved = args->peak_reserved = args->reservable = args->largest_free_block = (Figure){0};
  args->pool = (Figure){statistics.in_use + statistics.idle, true};
  args->peak_pool = (Figure){statistics.peak_reserved, true};
  if (PJRT_HAS(args, peak_allocated.is_set)) args->peak_allocated.is_set = false;
  return NULL;
}

PJRT_GETTER(Memory_Id, Memory, int, self->device->id * MEMORY_KINDS + (int)self->kind)
PJRT_GETTER(Memory_Kind_Id, Memory, int, (int)self->kind)
PJRT_TEXT_GETTER(Memory_Kind, Memory, memory_kind_names[self->kind])
PJRT_TEXT_GETTER(Memory_DebugString, Memory, self->device->label)
PJRT_TEXT_GETTER(Memory_ToString, Memory, self->device->label)
PJRT_ARRAY_GETTER(Memory_AddressableByDevices, Memory, &self->device, 1)
