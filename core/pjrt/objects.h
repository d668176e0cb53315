// The objects that jaxlib holds pointers to.
#pragma once

#include <string.h>

#include "pjrt/abi.h"
#include "replay/program.h"

#define MEMORY_KIND "device"

typedef struct Client Client;
typedef struct ClientDevice ClientDevice;
typedef struct UserData UserData;

// Each device has one memory space.
typedef struct {
  const void *functions;
  ClientDevice *device;
  UserData *user_data;
} Memory;

// A device of this host or another. It serves as its own description.
struct ClientDevice {
  int id, process_index, hardware_id;
  char *kind, *label;
  Device *local;  // NULL on another host
  Memory memory;
  Memory *memories[1];
};

// Python describes the client before JAX asks for it, and it lasts as long as the process.
struct Client {
  PythonObject *owner;  // compiles
  char *platform_version;
  int process_index;
  size_t device_count, local_count;
  ClientDevice **devices, **local_devices;
  Memory **local_memories;
};

ClientDevice *client_device_read(Reader *reader);
ClientDevice *client_find_device(const Client *client, int64_t id);

typedef struct Buffer Buffer;

// Takes the reference to the value.
Buffer *buffer_new(ClientDevice *device, PjrtType type, Words dimensions, Value *value);
// Gives a reference to the contents, unless the buffer has been deleted.
Error *buffer_value(Buffer *buffer, Value **value);
void buffer_delete(Buffer *buffer);
void buffer_destroy(Buffer *buffer);

typedef struct {
  size_t count;
  char **data;
  size_t *sizes;
} ByteStrings;

// Serves as both the executable and the loaded executable. Every Words points into the program's image.
typedef struct {
  References references;
  Program *program;
  atomic_bool is_deleted;
  size_t replicas, partitions;
  ClientDevice **devices;  // one for each placement
  struct { int replica, partition; } *logical_ids;
  Bytes fingerprint, device_assignment, compile_options;
  PjrtType *result_types;
  Words result_ranks, result_dimensions;
  ByteStrings argument_shardings, result_shardings, memory_kinds;
  int64_t code_bytes, argument_bytes, result_bytes, aliased_bytes, temporary_bytes;
  PjrtNamedValue costs[2];
} Executable;
