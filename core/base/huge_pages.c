#define _DEFAULT_SOURCE
#include "base/huge_pages.h"

#ifdef __linux__
#include <stdatomic.h>
#include <stdint.h>
#include <sys/mman.h>

// Arrays start at different places in a page, or equal indices of equal arrays would compete for one cache set.
enum { HUGE_PAGE = 2 << 20, STAGGER = 4096 + 256, STARTS = 16 };

// Lies just before the array.
typedef struct {
  void *start;
  size_t size;
} Mapping;

void *huge_pages_allocate(size_t size) {
  static atomic_uint count;
  if (size < HUGE_PAGE) return NULL;
  size_t offset = (1 + count++ % STARTS) * STAGGER;
  // The slack is never touched, so it takes addresses only.
  Mapping mapping = {.size = offset + size + 2 * HUGE_PAGE};
  mapping.start = mmap(NULL, mapping.size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping.start == MAP_FAILED) return NULL;
  char *aligned = (char *)mapping.start + (-(uintptr_t)mapping.start & (HUGE_PAGE - 1));
  // A last page that would be less than half full stays small.
  madvise(aligned, (offset + size + HUGE_PAGE / 2) / HUGE_PAGE * HUGE_PAGE, MADV_HUGEPAGE);
  ((Mapping *)(aligned + offset))[-1] = mapping;
  return aligned + offset;
}

void huge_pages_free(void *memory) {
  Mapping mapping = ((Mapping *)memory)[-1];
  munmap(mapping.start, mapping.size);
}

#else
void *huge_pages_allocate(size_t size) {
  (void)size;
  return NULL;
}

void huge_pages_free(void *memory) { (void)memory; }
#endif
