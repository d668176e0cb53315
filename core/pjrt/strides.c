#include "pjrt/strides.h"

#include <string.h>

Strided dense_array(const void *data, Words dimensions, AxisOrder order, size_t width, int64_t *strides) {
  int64_t stride = (int64_t)width;
  for (size_t place = dimensions.count; place-- > 0; stride *= dimensions.items[axis_at(order, place)])
    strides[axis_at(order, place)] = stride;
  return (Strided){data, dimensions, strides, width};
}

// The bytes of the axes from `first` on, if they are dense, and else 0.
static size_t dense_bytes(Strided array, AxisOrder order, size_t first) {
  int64_t expected = (int64_t)array.width;
  for (size_t place = array.dimensions.count; place-- > first;) {
    int64_t axis = axis_at(order, place), length = array.dimensions.items[axis];
    if (length != 1 && array.byte_strides[axis] != expected) return 0;
    expected *= length;
  }
  return (size_t)expected;
}

bool is_dense(Strided array, AxisOrder order) { return dense_bytes(array, order, 0); }

bool orders_agree(Words dimensions, AxisOrder a, AxisOrder b) {
  if (!a.count && !b.count) return true;
  for (size_t axis = 0; axis < dimensions.count; axis++)
    if (!dimensions.items[axis]) return true;
  int64_t strides[dimensions.count + 1];
  return is_dense(dense_array(NULL, dimensions, a, 1, strides), b);
}

// Inlined with a constant size, the copy is one load and one store.
static inline void gather_row(char *dense, const char *strided, int64_t length, int64_t stride, size_t size) {
  for (int64_t i = 0; i < length; i++) memcpy(dense + (size_t)i * size, strided + i * stride, size);
}

// Returns the end of what it wrote.
static char *gather_from(char *dense, Strided array, AxisOrder order, size_t place) {
  int64_t length = array.dimensions.items[axis_at(order, place)], stride = array.byte_strides[axis_at(order, place)];
  size_t inner_size = dense_bytes(array, order, place + 1);
  if (inner_size == 4) gather_row(dense, array.data, length, stride, 4);
  else if (inner_size) gather_row(dense, array.data, length, stride, inner_size);
  else
    for (int64_t i = 0; i < length; i++, array.data += stride) dense = gather_from(dense, array, order, place + 1);
  return dense + (size_t)length * inner_size;
}

void gather_strided(char *dense, Strided array, AxisOrder order) {
  size_t size = dense_bytes(array, order, 0);
  if (size) memcpy(dense, array.data, size);
  else gather_from(dense, array, order, 0);
}
