// An array's contents on one device, which a task produces or will produce, and the ways to move them.
//
// A device's tasks run in order, so a task finds every value settled that existed when it was submitted.
#pragma once

#include "replay/device.h"

typedef struct {
  References references;
  Device *device;
  size_t size;
  atomic_bool is_settled;
  Block *block;  // or else an error
  Error *error;
  int64_t commands;  // the contents are there when the queue has completed this many
} Value;

Value *value_new(Device *device, size_t size);
Value *value_retain(Value *value);
void value_release(Value *value);

// For tasks. Settling takes the block and the error; the caller of `value_block` gets a reference.
void value_settle(Value *value, Block *block, Error *error);
Error *value_block(Value *value, Block **block);

// For any thread. None of these waits for a task.
Event *value_ready(Value *value);
// The caller may reuse `data` as soon as this returns.
Error *value_upload(Device *device, const void *data, size_t size, Value **value);
// The same for memory from malloc, which this takes.
Error *value_upload_and_free(Device *device, void *data, size_t size, Value **value);
Event *value_download(Value *value, void *host);
// For a value in the host's memory. Takes `data`, which came from malloc.
Value *value_on_host(Device *device, void *data, size_t size);
Error *value_copy_to(Value *value, bool is_on_host, Device *device, bool to_host, Value **copy);
