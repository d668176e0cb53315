// Our own declarations of what we use of the PJRT C API, version 0.115.
//
// Every entry point takes one struct that starts with its size and an extension pointer. Each is declared where it
// is answered, as far as the last field that we use.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/error.h"

typedef struct PjrtError PjrtError;
// Takes the error, which may be NULL.
PjrtError *pjrt_error(Error *error);

#define PJRT_HEADER   \
  size_t struct_size; \
  void *extension_start

// Defines `pjrt_<name>`. The body that follows sees the fields through `args`, and returns an Error or NULL.
#define PJRT_ENTRY(name, ...)                                                   \
  typedef struct {                                                              \
    PJRT_HEADER;                                                                \
    __VA_ARGS__                                                                 \
  } name##_Args;                                                                \
  static Error *answer_##name(name##_Args *args);                               \
  PjrtError *pjrt_##name(void *args) { return pjrt_error(answer_##name(args)); } \
  static Error *answer_##name(__attribute__((unused)) name##_Args *args)

// The common case of one object in and one value out, or an array or a text with its length.
#define PJRT_GETTER(name, Self, Type, value)   \
  PJRT_ENTRY(name, Self *self; Type result;) { \
    __attribute__((unused)) Self *self = args->self; \
    args->result = (value);                    \
    return NULL;                               \
  }
#define PJRT_ARRAY_GETTER(name, Self, array, length)                \
  PJRT_ENTRY(name, Self *self; const void *items; size_t count;) { \
    __attribute__((unused)) Self *self = args->self;                \
    args->items = (array);                                          \
    args->count = (length);                                         \
    return NULL;                                                    \
  }
#define PJRT_TEXT_GETTER(name, Self, text) PJRT_ARRAY_GETTER(name, Self, text, strlen(args->items))

// An older jaxlib passes a shorter struct.
#define PJRT_HAS(args, field) ((args)->struct_size >= (size_t)((char *)(&(args)->field + 1) - (char *)(args)))

typedef enum { PJRT_STRING, PJRT_INT64, PJRT_INT64_LIST, PJRT_FLOAT, PJRT_BOOL } PjrtValueType;

typedef struct {
  PJRT_HEADER;
  const char *name;
  size_t name_size;
  PjrtValueType type;
  union {
    int64_t int64_value;
    const int64_t *int64_list;
    float float_value;
  };
  size_t value_size;
} PjrtNamedValue;

typedef enum { PJRT_LAYOUT_TILED, PJRT_LAYOUT_STRIDES } PjrtLayoutType;

typedef struct {
  PJRT_HEADER;
  struct {
    PJRT_HEADER;
    const int64_t *minor_to_major;
    size_t rank;
    const int64_t *tile_dims;
    const size_t *tile_dim_sizes;
    size_t tile_count;
  } tiled;
  PjrtLayoutType type;
} PjrtLayout;

// An element type's number; anygpu/runtime/core/elements.py has them by name.
typedef int32_t PjrtType;
