#include <stdlib.h>

#include "pjrt/objects.h"
#include "pjrt/packing.h"
#include "pjrt/strides.h"

struct Buffer {
  Memory *memory;
  PjrtType type;
  size_t size;
  AxisOrder order;  // its items follow the dimensions
  _Atomic uint64_t donated_to;
  Mutex mutex;
  Value *value;  // NULL once deleted
  size_t rank;
  int64_t dimensions[];
};

// On the host, where a type narrower than a byte takes a whole one.
static size_t element_size(PjrtType type) {
  enum { S16 = 3, S32, S64, U16 = 7, U32, U64, F16, F32, F64, BF16, C64, C128, TOKEN = 23 };
  static const uint8_t wide[] = {[S16] = 2, [S32] = 4, [S64] = 8, [U16] = 2,  [U32] = 4, [U64] = 8,
                                 [F16] = 2, [F32] = 4, [F64] = 8, [BF16] = 2, [C64] = 8, [C128] = 16};
  if (type == TOKEN) return 0;
  return (size_t)type < sizeof wide && wide[type] ? wide[type] : 1;
}

// Zero unless the type is packed.
static unsigned packed_bits(PjrtType type) {
  enum { S4 = 21, U4, S2 = 24, U2, F4 = 29 };
  return type == S4 || type == U4 || type == F4 ? 4 : type == S2 || type == U2 ? 2 : 0;
}

static size_t host_size(PjrtType type, Words dimensions) {
  size_t size = element_size(type);
  for (size_t axis = 0; axis < dimensions.count; axis++) size *= (size_t)dimensions.items[axis];
  return size;
}

Buffer *buffer_new(Memory *memory, PjrtType type, Words dimensions, AxisOrder order, Value *value) {
  Buffer *buffer = new_zeroed(1, sizeof(Buffer) + (dimensions.count + order.count) * sizeof(int64_t));
  *buffer = (Buffer){.memory = memory, .type = type, .size = value->size, .value = value, .rank = dimensions.count};
  mutex_init(&buffer->mutex);
  int64_t *axes = buffer->dimensions + dimensions.count;
  for (size_t axis = 0; axis < dimensions.count; axis++) buffer->dimensions[axis] = dimensions.items[axis];
  for (size_t place = 0; place < order.count; place++) axes[place] = order.items[place];
  buffer->order = (AxisOrder){order.count, axes};
  return buffer;
}

static Words dimensions_of(const Buffer *buffer) { return (Words){buffer->rank, buffer->dimensions}; }

static bool is_on_host(const Memory *memory) { return memory->kind != MEMORY_DEVICE; }

bool buffer_is_stored_as(const Buffer *buffer, MemoryKind kind, AxisOrder order) {
  return is_on_host(buffer->memory) == (kind != MEMORY_DEVICE) &&
         orders_agree(dimensions_of(buffer), buffer->order, order);
}

bool buffer_mark_donated(Buffer *buffer, uint64_t execution) {
  return atomic_exchange(&buffer->donated_to, execution) == execution;
}

bool buffer_is_donated(const Buffer *buffer, uint64_t execution) { return buffer->donated_to == execution; }

LayoutText *buffer_layout_text(const Buffer *buffer) { return layout_text(buffer->rank, buffer->order); }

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

// `axes` has room for the layout's rank.
static Error *read_order(const PjrtLayout *layout, int64_t *axes, AxisOrder *order) {
  if (!layout) return NULL;
  if (layout->type != PJRT_LAYOUT_TILED || layout->tiled.tile_count)
    return error_new(ERROR_UNIMPLEMENTED, "A layout on anygpu is an order of axes, with no tiles or strides.");
  size_t rank = layout->tiled.rank;
  for (size_t place = 0; place < rank; place++) axes[place] = layout->tiled.minor_to_major[rank - 1 - place];
  *order = (AxisOrder){rank, axes};
  return NULL;
}

// As a buffer holds it, in memory from malloc.
static Error *copy_as_stored(Strided array, AxisOrder order, size_t size, unsigned bits, void **stored) {
  void *dense;
  TRY(host_allocate(size, &dense));
  if (size) gather_strided(dense, array, order);
  *stored = dense;
  if (!bits) return NULL;
  Error *error = host_allocate(packed_size(size, bits), stored);
  if (!error) pack(*stored, dense, size, bits);
  free(dense);
  return error;
}

PJRT_ENTRY(Client_BufferFromHostBuffer, Client *client; const void *data; PjrtType type; const int64_t *dimensions;
           size_t rank; const int64_t *byte_strides; size_t stride_count; int semantics; ClientDevice *device;
           Memory *memory; const PjrtLayout *layout; Event *done_with_data; Buffer *buffer;) {
  Memory *memory = args->memory ? args->memory : args->device->memories[MEMORY_DEVICE];
  TRY(check_local(memory->device));
  Device *device = memory->device->local;
  int64_t axes[args->rank + 1], strides[args->rank + 1];
  AxisOrder order = {0};
  TRY(read_order(args->layout, axes, &order));
  Strided array = {args->data, {args->rank, args->dimensions}, args->byte_strides, element_size(args->type)};
  if (!args->stride_count) array = dense_array(array.data, array.dimensions, (AxisOrder){0}, array.width, strides);
  unsigned bits = packed_bits(args->type);
  size_t given_size = host_size(args->type, array.dimensions), size = bits ? packed_size(given_size, bits) : given_size;
  if (!is_on_host(memory)) TRY(pool_check_block(&device->pool, size));

  // Whatever the semantics allow, we are done with the data on return: users do change it straight away.
  Value *value;
  if (!is_on_host(memory) && !bits && (!size || is_dense(array, order))) {
    TRY(value_upload(device, args->data, size, &value));
  } else {
    void *dense;
    TRY(copy_as_stored(array, order, given_size, bits, &dense));
    if (is_on_host(memory)) value = value_on_host(device, dense, size);
    else TRY(value_upload_and_free(device, dense, size, &value));
  }
  args->buffer = buffer_new(memory, args->type, array.dimensions, order, value);
  args->done_with_data = event_ended(NULL);
  return NULL;
}

static Event *download(const Buffer *buffer, Value *value, void *host) {
  unsigned bits = packed_bits(buffer->type);
  if (!bits) return value_download(value, host);
  return download_unpacked(value, host, host_size(buffer->type, dimensions_of(buffer)), bits);
}

// For a host that wants the axes in another order than the buffer's. It waits for the contents.
static Error *download_reordered(const Buffer *buffer, Value *value, void *host, AxisOrder order) {
  void *stored;
  TRY(host_allocate(host_size(buffer->type, dimensions_of(buffer)), &stored));
  Event *downloaded = download(buffer, value, stored);
  Error *error = event_wait(downloaded);
  int64_t strides[buffer->rank];
  Strided array = dense_array(stored, dimensions_of(buffer), buffer->order, element_size(buffer->type), strides);
  if (!error) gather_strided(host, array, order);
  event_release(downloaded);
  free(stored);
  return error;
}

PJRT_ENTRY(Buffer_ToHostBuffer, Buffer *buffer; const PjrtLayout *layout; void *host; size_t size; Event *event;) {
  Buffer *buffer = args->buffer;
  size_t size = host_size(buffer->type, dimensions_of(buffer));
  if (!args->host && size) {
    args->size = size;
    args->event = NULL;
    return NULL;
  }
  if (args->size < size) return error_new(ERROR_INVALID_ARGUMENT, "%zu bytes do not fit in %zu.", size, args->size);
  int64_t axes[buffer->rank + 1];
  AxisOrder order = buffer->order;
  TRY(read_order(args->layout, axes, &order));
  Value *value;
  TRY(buffer_value(buffer, &value));
  args->event = orders_agree(dimensions_of(buffer), buffer->order, order)
                    ? download(buffer, value, args->host)
                    : event_ended(download_reordered(buffer, value, args->host, order));
  value_release(value);
  return NULL;
}

static Error *copy_buffer(Buffer *buffer, Memory *memory, Buffer **result) {
  Value *value, *copy;
  TRY(check_local(memory->device));
  TRY(buffer_value(buffer, &value));
  Error *error = value_copy_to(value, is_on_host(buffer->memory), memory->device->local, is_on_host(memory), &copy);
  value_release(value);
  if (!error) *result = buffer_new(memory, buffer->type, dimensions_of(buffer), buffer->order, copy);
  return error;
}

PJRT_ENTRY(Buffer_CopyToDevice, Buffer *buffer; ClientDevice *device; Buffer *copy;) {
  return copy_buffer(args->buffer, args->device->memories[MEMORY_DEVICE], &args->copy);
}

PJRT_ENTRY(Buffer_CopyToMemory, Buffer *buffer; Memory *memory; Buffer *copy;) {
  return copy_buffer(args->buffer, args->memory, &args->copy);
}

PJRT_ENTRY(Buffer_ReadyEvent, Buffer *buffer; Event *event;) {
  Value *value = NULL;
  Error *error = check_not_forked();
  if (!error) error = buffer_value(args->buffer, &value);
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
PJRT_GETTER(Buffer_Device, Buffer, ClientDevice *, self->memory->device)
PJRT_GETTER(Buffer_Memory, Buffer, Memory *, self->memory)
PJRT_GETTER(Buffer_IsOnCpu, Buffer, bool, false)
PJRT_ARRAY_GETTER(Buffer_Dimensions, Buffer, self->dimensions, self->rank)
PJRT_ARRAY_GETTER(Buffer_UnpaddedDimensions, Buffer, self->dimensions, self->rank)
PJRT_ARRAY_GETTER(Buffer_DynamicDimensionIndices, Buffer, NULL, 0)
