// Reads the 64-bit words in which Python describes an executable. anygpu/runtime/core/image.py writes them.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "base/error.h"

typedef struct {
  const int64_t *next;
} Reader;

typedef struct {
  size_t count;
  const int64_t *items;
} Words;

typedef struct {
  char *data;
  size_t size;
} Bytes;

static inline int64_t read_word(Reader *reader) { return *reader->next++; }
static inline size_t read_size(Reader *reader) { return (size_t)read_word(reader); }
static inline void *read_pointer(Reader *reader) { return (void *)(intptr_t)read_word(reader); }

// The result points into the image.
static inline Words read_words(Reader *reader) {
  Words words = {.count = read_size(reader)};
  words.items = reader->next;
  reader->next += words.count;
  return words;
}

// The result is Python's memory, ends in a zero, and lasts only as long as the call from Python.
static inline Bytes borrow_bytes(Reader *reader) {
  Bytes bytes = {.data = read_pointer(reader)};
  bytes.size = read_size(reader);
  return bytes;
}

// The caller frees the result's data.
static inline Bytes read_bytes(Reader *reader) {
  Bytes bytes = borrow_bytes(reader);
  bytes.data = copy_bytes(bytes.data, bytes.size);
  return bytes;
}
