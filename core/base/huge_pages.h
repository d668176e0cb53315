// Host memory for the large arrays of a CPU device. Huge pages take fewer faults when fresh, and fewer TLB misses.
#pragma once

#include <stddef.h>

// NULL if the size is too small to gain, or the system has no such pages or no memory.
void *huge_pages_allocate(size_t size);
void huge_pages_free(void *memory);
