// Failures as values. A function that can fail returns an Error that its caller owns, or NULL.
#pragma once

#include <stddef.h>

// The numbers are PJRT's.
typedef enum {
  ERROR_CANCELLED = 1,
  ERROR_INVALID_ARGUMENT = 3,
  ERROR_NOT_FOUND = 5,
  ERROR_RESOURCE_EXHAUSTED = 8,
  ERROR_FAILED_PRECONDITION = 9,
  ERROR_UNIMPLEMENTED = 12,
  ERROR_INTERNAL = 13,
  ERROR_UNAVAILABLE = 14,  // the device is lost
} ErrorCode;

typedef struct {
  ErrorCode code;
  char *message;
} Error;

Error *error_new(ErrorCode code, const char *format, ...) __attribute__((format(printf, 2, 3)));
// Both accept NULL.
Error *error_copy(const Error *error);
void error_free(Error *error);

#define TRY(call)                   \
  do {                              \
    Error *failure_ = (call);       \
    if (failure_) return failure_;  \
  } while (0)

// Zeroed host memory for bookkeeping, released with free(). Aborts when even that much is not to be had.
void *new_zeroed(size_t count, size_t size);
#define NEW(type) ((type *)new_zeroed(1, sizeof(type)))
#define NEW_ARRAY(type, count) ((type *)new_zeroed((count), sizeof(type)))
// A copy of `size` bytes, with a zero after them.
char *copy_bytes(const void *data, size_t size);
// For memory as large as an array, which the host may well lack.
Error *host_allocate(size_t size, void **memory);
