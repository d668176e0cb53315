// Host arrays that are not dense and row-major.
#pragma once

#include <stdbool.h>

#include "base/reader.h"

bool is_row_major(Words dimensions, const int64_t *byte_strides, size_t element_size);
// Copies the strided array into `dense`, in row-major order. The array has an axis and is not empty.
void gather_strided(char *dense, const char *strided, Words dimensions, const int64_t *byte_strides, size_t element_size);
