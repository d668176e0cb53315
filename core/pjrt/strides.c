#include "pjrt/strides.h"

#include <string.h>

bool is_row_major(Words dimensions, const int64_t *byte_strides, size_t element_size) {
  int64_t expected = (int64_t)element_size;
  for (size_t axis = dimensions.count; axis-- > 0; expected *= dimensions.items[axis])
    if (dimensions.items[axis] != 1 && byte_strides[axis] != expected) return false;
  return true;
}

// Inlined with a constant size, the copy is one load and one store.
static inline void gather_row(char *dense, const char *strided, int64_t length, int64_t stride, size_t size) {
  for (int64_t i = 0; i < length; i++) memcpy(dense + (size_t)i * size, strided + i * stride, size);
}

void gather_strided(char *dense, const char *strided, Words dimensions, const int64_t *byte_strides, size_t element_size) {
  int64_t length = dimensions.items[0], stride = byte_strides[0];
  Words inner = {dimensions.count - 1, dimensions.items + 1};
  size_t inner_size = element_size;
  for (size_t axis = 0; axis < inner.count; axis++) inner_size *= (size_t)inner.items[axis];

  if (!is_row_major(inner, byte_strides + 1, element_size)) {
    for (int64_t i = 0; i < length; i++)
      gather_strided(dense + (size_t)i * inner_size, strided + i * stride, inner, byte_strides + 1, element_size);
  } else if (inner_size == 4) {
    gather_row(dense, strided, length, stride, 4);
  } else {
    gather_row(dense, strided, length, stride, inner_size);
  }
}
