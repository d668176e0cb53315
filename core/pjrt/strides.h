// Host arrays whose elements do not lie in the order in which they are wanted.
#pragma once

#include <stdbool.h>

#include "base/reader.h"

// An array's axes in the order in which they lie in memory, the slowest first. An empty one stands for row-major.
typedef Words AxisOrder;

typedef struct {
  const char *data;
  Words dimensions;
  const int64_t *byte_strides;
  size_t width;  // of an element
} Strided;

static inline int64_t axis_at(AxisOrder order, size_t place) { return order.count ? order.items[place] : (int64_t)place; }

// Whether both orders put every element in the same place.
bool orders_agree(Words dimensions, AxisOrder a, AxisOrder b);
// `strides` has room for one for each axis.
Strided dense_array(const void *data, Words dimensions, AxisOrder order, size_t width, int64_t *strides);
bool is_dense(Strided array, AxisOrder order);
// Copies the array, which is not empty, into `dense`.
void gather_strided(char *dense, Strided array, AxisOrder order);
