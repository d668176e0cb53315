// 4-bit and 2-bit elements take a byte each on the host. In a buffer they fill 32-bit words, from the lowest bits up.
#pragma once

#include "replay/value.h"

size_t packed_size(size_t count, unsigned bits);
// `packed` has `packed_size` bytes.
void pack(uint8_t *packed, const uint8_t *bytes, size_t count, unsigned bits);
Event *download_unpacked(Value *value, uint8_t *bytes, size_t count, unsigned bits);
