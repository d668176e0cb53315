#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "drivers/driver.h"

void add_feature(DeviceFacts *facts, const char *format, ...) {
  va_list arguments, again;
  va_start(arguments, format);
  va_copy(again, arguments);
  size_t before = facts->features ? strlen(facts->features) : 0, size = (size_t)vsnprintf(NULL, 0, format, arguments);
  char *text = NEW_ARRAY(char, before + size + 2);
  if (before) memcpy(text, facts->features, before);
  text[before] = ' ';
  vsnprintf(text + before + 1, size + 1, format, again);
  va_end(again);
  va_end(arguments);
  free(facts->features);
  facts->features = text;
}
