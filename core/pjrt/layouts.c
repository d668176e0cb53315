// PJRT's extension for layouts: the order in which an array's axes lie in memory.
#include <stdio.h>
#include <stdlib.h>

#include "pjrt/objects.h"

LayoutText *layout_text(size_t rank, AxisOrder order) {
  enum { MOST_DIGITS = 20 };
  size_t capacity = 3 + rank * (MOST_DIGITS + 1), length = 1;
  LayoutText *text = NEW_ARRAY(char, capacity);
  text[0] = '{';
  for (size_t place = rank; place-- > 0;)
    length += (size_t)snprintf(text + length, capacity - length, place ? "%d," : "%d", (int)axis_at(order, place));
  text[length] = '}';
  return text;
}

PJRT_ENTRY(Layouts_Destroy, LayoutText *layout;) {
  free(args->layout);
  return NULL;
}

PJRT_GETTER(Layouts_Serialize, LayoutText, Loan, lend_copy((Bytes){self, strlen(self)}))
PJRT_GETTER(Layouts_OfBuffer, Buffer, LayoutText *, buffer_layout_text(self))

PJRT_ENTRY(Layouts_Default, void *owner; PjrtType type; const int64_t *dimensions; size_t rank; LayoutText *layout;) {
  args->layout = layout_text(args->rank, (AxisOrder){0});
  return NULL;
}

typedef struct {
  size_t count;
  LayoutText **layouts;
} Layouts;

PJRT_GETTER(Layouts_OfResults, Executable, Layouts, ((Layouts){self->results.ranks.count, self->results.layouts}))
PJRT_GETTER(Layouts_OfArguments, Executable, Layouts, ((Layouts){self->arguments.ranks.count, self->arguments.layouts}))
