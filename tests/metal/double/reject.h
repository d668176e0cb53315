#pragma once

#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

// Ends the process: on a Mac this would be a crash or a wrong number, and nothing may catch it.
[[noreturn]] __attribute__((format(printf, 1, 2))) inline void reject(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  fputs("The Metal double rejects this: ", stderr);
  vfprintf(stderr, format, arguments);
  fputs("\n", stderr);
  _exit(70);
}
