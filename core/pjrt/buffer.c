#include <stdlib.h>

#include "pjrt/objects.h"
#include "pjrt/strides.h"

struct Buffer {
  ClientDevice *device;
  PjrtType type;
  size_t size;
  Mutex mutex;
  Value *value;  // NULL once deleted
  size_t rank;
  int64_t dimensions[];
};

// By PjrtType. Types narrower than a byte take a whole one, on the host and on the device.
static size_t element_size(PjrtType type) {
  enum { S16 = 3, S32, S64, U16 = 7, U32, U64, F16, F32, F64, BF16, C64, C128, TOKEN = 23 };
  static const uint8_t wide[] = {[S16] = 2, [S32] = 4, [S64] = 8, [U16] = 2,  [U32] = 4, [U64] = 8,
                                 [F16] = 2, [F32] = 4, [F64] = 8, [BF16] = 2, [C64] = 8, [C128] = 16};
  if (type == TOKEN) return 0;
  return (size_t)type < sizeof wide && wide[type] ? wide[type] : 1;
}

Buffer *buffer_new(ClientDevice *device, PjrtType type, Words dimensions, Value *value) {
  Buffer *buffer = new_zeroed(1, sizeof(Buffer) + dimensions.count * sizeof(int64_t));
  *buffer = (Buffer){.device = device, .type = type, .size = value->size, .value = value, .rank = dimensions.count};
  mutex_init(&buffer->mutex);
  for (size_t axis = 0; axis < dimensions.count; axis++) buffer->dimensions[axis] = dimensions.items[axis];
  return buffer;
}

Error *buffer_value(Buffer *buffer, Value **value) {
  mutex_lock(&buffer->mutex);
  *value = buffer->value ? value_retain(buffer->value) : NULL;
  mutex_unlock(&buffer->mutex);
  return *value ? NULL : error_new(ERROR_INVALID_ARGUMENT, "Buffer has been deleted or donated.");
}

void buffer_delete(Buffer *buffer) {
  mutex_lock(&buffer->mutex);
  Value *value = buffer->value;
  buffer->value = NULL;
  mutex_unlock(&buffer->mutex);
  value_release(value);
}

void buffer_destroy(Buffer *buffer) {
  if (buffer) value_release(buffer->value);
  free(buffer);
}

static Error *check_local(const ClientDevice *device) {
  return device->local ? NULL : error_new(ERROR_INVALID_ARGUMENT, "%s is on another host.", device->label);
}

static Error *check_row_major(const PjrtLayout *layout, Words dimensions) {
  if (!layout) return NULL;
  bool is_plain = layout->type == PJRT_LAYOUT_TILED && !layout->tiled.tile_count;
  int64_t previous = (int64_t)dimensions.count;
  for (size_t i = 0; is_plain && i < layout->tiled.rank; i++) {
    int64_t axis = layout->tiled.minor_to_major[i];
    if (dimensions.items[axis] == 0) return NULL;
    if (dimensions.items[axis] == 1) continue;
    is_plain = axis < previous;
    previous = axis;
  }
  return is_plain ? NULL : error_new(ERROR_UNIMPLEMENTED, "anygpu keeps arrays in row-major order only.");
}

PJRT_ENTRY(Client_BufferFromHostBuffer, Client *client; const void *data; PjrtType type; const int64_t *dimensions;
           size_t rank; const int64_t *byte_strides; size_t stride_count; int semantics; ClientDevice *device;
           Memory *memory; const PjrtLayout *layout; Event *done_with_data; Buffer *buffer;) {
  ClientDevice *device = args->memory ? args->memory->device : args->device;
  Words dimensions = {args->rank, args->dimensions};
  TRY(check_local(device));
  TRY(check_row_major(args->layout, dimensions));
  size_t width = element_size(args->type), size = width;
  for (size_t axis = 0; axis < args->rank; axis++) size *= (size_t)args->dimensions[axis];
  TRY(pool_check_block(&device->local->pool, size));

  // Whatever the semantics allow, we are done with the data on return: users do change it straight away.
  Value *value;
  if (!size || !args->stride_count || is_row_major(dimensions, args->byte_strides, width)) {
    TRY(value_upload(device->local, args->data, size, &value));
  } else {
    void *dense;
    TRY(host_allocate(size, &dense));
    gather_strided(dense, args->data, dimensions, args->byte_strides, width);
    TRY(value_upload_and_free(device->local, dense, size, &value));
  }
  args->buffer = buffer_new(device, args->type, dimensions, value);
  args->done_with_data = event_ended(NULL);
  return NULL;
}

PJRT_ENTRY(Buffer_ToHostBuffer, Buffer *buffer; const PjrtLayout *layout; void *host; size_t size; Event *event;) {
  Buffer *buffer = args->buffer;
  if (!args->host && buffer->size) {
    args->size = buffer->size;
    args->event = NULL;
    return NULL;
  }
  if (args->size < buffer->size)
    return error_new(ERROR_INVALID_ARGUMENT, "%zu bytes do not fit in %zu.", buffer->size, args->size);
  TRY(check_row_major(args->layout, (Words){buffer->rank, buffer->dimensions}));
  Value *value;
  TRY(buffer_value(buffer, &value));
  args->event = value_download(value, args->host);
  value_release(value);
  return NULL;
}

static Error *copy_buffer(Buffer *buffer, ClientDevice *device, Buffer **result) {
  Value *value, *copy;
  TRY(check_local(device));
  TRY(buffer_value(buffer, &value));
  Error *error = value_copy_to(value, device->local, &copy);
  value_release(value);
  if (!error) *result = buffer_new(device, buffer->type, (Words){buffer->rank, buffer->dimensions}, copy);
  return error;
}

PJRT_ENTRY(Buffer_CopyToDevice, Buffer *buffer; ClientDevice *device; Buffer *copy;) {
  return copy_buffer(args->buffer, args->device, &args->copy);
}

PJRT_ENTRY(Buffer_CopyToMemory, Buffer *buffer; Memory *memory; Buffer *copy;) {
  return copy_buffer(args->buffer, args->memory->device, &args->copy);
}

PJRT_ENTRY(Buffer_ReadyEvent, Buffer *buffer; Event *event;) {
  Value *value;
  Error *error = buffer_value(args->buffer, &value);
  args->event = error ? event_ended(error) : value_ready(value);
  value_release(value);
  return NULL;
}

// Not an address that the host can use: it only tells whether two buffers share their memory.
PJRT_ENTRY(Buffer_UnsafePointer, Buffer *buffer; uintptr_t pointer;) {
  Value *value;
  TRY(buffer_value(args->buffer, &value));
  args->pointer = value->is_settled && value->block ? (uintptr_t)value->block : (uintptr_t)value;
  value_release(value);
  return NULL;
}

PJRT_ENTRY(Buffer_Delete, Buffer *buffer;) {
  buffer_delete(args->buffer);
  return NULL;
}

PJRT_ENTRY(Buffer_IsDeleted, Buffer *buffer; bool is_deleted;) {
  mutex_lock(&args->buffer->mutex);
  args->is_deleted = !args->buffer->value;
  mutex_unlock(&args->buffer->mutex);
  return NULL;
}

PJRT_ENTRY(Buffer_Destroy, Buffer *buffer;) {
  buffer_destroy(args->buffer);
  return NULL;
}

PJRT_GETTER(Buffer_ElementType, Buffer, PjrtType, self->type)
PJRT_GETTER(Buffer_OnDeviceSizeInBytes, Buffer, size_t, self->size)
PJRT_GETTER(Buffer_Device, Buffer, ClientDevice *, self->device)
PJRT_GETTER(Buffer_Memory, Buffer, Memory *, &self->device->memory)
PJRT_GETTER(Buffer_IsOnCpu, Buffer, bool, false)
PJRT_ARRAY_GETTER(Buffer_Dimensions, Buffer, self->dimensions, self->rank)
PJRT_ARRAY_GETTER(Buffer_UnpaddedDimensions, Buffer, self->dimensions, self->rank)
PJRT_ARRAY_GETTER(Buffer_DynamicDimensionIndices, Buffer, NULL, 0)
