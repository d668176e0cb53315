#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

Error *error_new(ErrorCode code, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  size_t size = (size_t)vsnprintf(NULL, 0, format, arguments) + 1;
  va_end(arguments);

  Error *error = NEW(Error);
  error->code = code;
  error->message = NEW_ARRAY(char, size);
  va_start(arguments, format);
  vsnprintf(error->message, size, format, arguments);
  va_end(arguments);
  return error;
}

Error *error_copy(const Error *error) { return error ? error_new(error->code, "%s", error->message) : NULL; }

void error_free(Error *error) {
  if (!error) return;
  free(error->message);
  free(error);
}

void *new_zeroed(size_t count, size_t size) {
  void *memory = calloc(count ? count : 1, size);
  if (!memory) {
    fputs("anygpu: the host is out of memory\n", stderr);
    abort();
  }
  return memory;
}

char *copy_bytes(const void *data, size_t size) {
  char *copy = NEW_ARRAY(char, size + 1);
  if (size) memcpy(copy, data, size);
  return copy;
}

Error *host_allocate(size_t size, void **memory) {
  *memory = malloc(size ? size : 1);
  return *memory ? NULL : error_new(ERROR_RESOURCE_EXHAUSTED, "The host has no memory for a copy of %zu bytes.", size);
}
