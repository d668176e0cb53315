#include "pjrt/objects.h"

// Takes the reference to `owner`.
EXPORT Client *anygpu_client_new(const int64_t *image, PythonObject *owner) {
  Reader *reader = &(Reader){image};
  Client *client = NEW(Client);
  client->owner = owner;
  client->platform_version = read_bytes(reader).data;
  client->process_index = (int)read_word(reader);
  client->device_count = read_size(reader);
  client->devices = NEW_ARRAY(ClientDevice *, client->device_count);
  client->local_devices = NEW_ARRAY(ClientDevice *, client->device_count);
  client->local_memories = NEW_ARRAY(Memory *, client->device_count * MEMORY_KINDS);
  for (size_t i = 0; i < client->device_count; i++) {
    ClientDevice *device = client->devices[i] = client_device_read(reader);
    if (!device->local) continue;
    device->hardware_id = (int)client->local_count++;
    client->local_devices[device->hardware_id] = device;
    memcpy(client->local_memories + device->hardware_id * MEMORY_KINDS, device->memories, sizeof device->memories);
  }
  return client;
}

ClientDevice *client_find_device(const Client *client, int64_t id) {
  for (size_t i = 0; i < client->device_count; i++)
    if (client->devices[i]->id == id) return client->devices[i];
  return NULL;
}

PJRT_ENTRY(Plugin_Initialize, ) { return NULL; }

// Unless it is told a version, jaxlib sends the StableHLO of twelve weeks ago, and fails on any newer operation.
static int64_t stablehlo_version[3];

EXPORT void anygpu_set_stablehlo_version(int64_t major, int64_t minor, int64_t patch) {
  memcpy(stablehlo_version, (int64_t[]){major, minor, patch}, sizeof stablehlo_version);
}

PJRT_ENTRY(Plugin_Attributes, const PjrtNamedValue *attributes; size_t count;) {
  static const char key[] = "stablehlo_current_version";
  static const PjrtNamedValue version = {.struct_size = sizeof version, .name = key, .name_size = sizeof key - 1,
                                         .type = PJRT_INT64_LIST, .int64_list = stablehlo_version, .value_size = 3};
  args->attributes = &version;
  args->count = 1;
  return NULL;
}

// Hosts learn of each other's devices in Python, so the key-value callbacks go unused.
PJRT_ENTRY(Client_Create, const PjrtNamedValue *options; size_t option_count; void *key_value_store[4]; Client *client;) {
  static const char key[] = "anygpu_client";
  for (const PjrtNamedValue *option = args->options; option < args->options + args->option_count; option++) {
    if (option->type != PJRT_INT64 || option->name_size != strlen(key) || memcmp(option->name, key, strlen(key)))
      continue;
    args->client = (Client *)(intptr_t)option->int64_value;
    return NULL;
  }
  return error_new(ERROR_INVALID_ARGUMENT, "This plug-in is started by its Python package, anygpu.");
}

PJRT_ENTRY(Client_Destroy, Client *client;) {
  for (size_t i = 0; i < args->client->local_count; i++) pool_free_idle(&args->client->local_devices[i]->local->pool);
  return NULL;
}

PJRT_TEXT_GETTER(Client_PlatformName, Client, "anygpu")
PJRT_TEXT_GETTER(Client_PlatformVersion, Client, self->platform_version)
PJRT_GETTER(Client_ProcessIndex, Client, int, self->process_index)
PJRT_ARRAY_GETTER(Client_Devices, Client, self->devices, self->device_count)
PJRT_ARRAY_GETTER(Client_AddressableDevices, Client, self->local_devices, self->local_count)
PJRT_ARRAY_GETTER(Client_AddressableMemories, Client, self->local_memories, self->local_count * MEMORY_KINDS)
PJRT_ENTRY(Client_UpdateGlobalProcessInfo, Client *client;) { return NULL; }

PJRT_ENTRY(Client_LookupDevice, Client *client; int id; ClientDevice *device;) {
  args->device = client_find_device(args->client, args->id);
  return args->device ? NULL : error_new(ERROR_INVALID_ARGUMENT, "There is no device %d.", args->id);
}

PJRT_ENTRY(Client_LookupAddressableDevice, Client *client; int hardware_id; ClientDevice *device;) {
  if ((size_t)args->hardware_id >= args->client->local_count)
    return error_new(ERROR_INVALID_ARGUMENT, "This host has no device %d.", args->hardware_id);
  args->device = args->client->local_devices[args->hardware_id];
  return NULL;
}

PJRT_ENTRY(Client_DefaultDeviceAssignment, Client *client; int replicas, partitions; size_t capacity; int *ids;) {
  size_t count = (size_t)args->replicas * (size_t)args->partitions;
  if (count > args->client->device_count || count > args->capacity)
    return error_new(ERROR_INVALID_ARGUMENT, "%zu devices are needed and there are %zu.", count,
                     args->client->device_count);
  for (size_t i = 0; i < count; i++) args->ids[i] = args->client->devices[i]->id;
  return NULL;
}
