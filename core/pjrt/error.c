#include <stdlib.h>
#include <string.h>

#include "pjrt/abi.h"

// A newer jaxlib calls through this table, an older one through the entry points below.
typedef struct {
  size_t struct_size, instance_size;
  void *extension_start;
  void (*destroy)(PjrtError *error);
  void (*message)(const PjrtError *error, const char **message, size_t *size);
  int (*code)(const PjrtError *error);
  void (*for_each_payload)(const PjrtError *error, void *visitor, void *argument);
} ErrorFunctions;

struct PjrtError {
  const ErrorFunctions *functions;
  Error *error;
};

static void destroy(PjrtError *self) {
  if (self) error_free(self->error);
  free(self);
}

static void get_message(const PjrtError *self, const char **message, size_t *size) {
  *message = self->error->message;
  *size = strlen(*message);
}

static int get_code(const PjrtError *self) { return (int)self->error->code; }

static void visit_no_payload(const PjrtError *self, void *visitor, void *argument) {
  (void)self, (void)visitor, (void)argument;
}

PjrtError *pjrt_error(Error *error) {
  static const ErrorFunctions functions = {
      sizeof(ErrorFunctions), sizeof(PjrtError), NULL, destroy, get_message, get_code, visit_no_payload};
  if (!error) return NULL;
  PjrtError *self = NEW(PjrtError);
  *self = (PjrtError){&functions, error};
  return self;
}

PJRT_ENTRY(Error_Destroy, PjrtError *error;) {
  destroy(args->error);
  return NULL;
}

PJRT_TEXT_GETTER(Error_Message, PjrtError, self->error->message)
PJRT_GETTER(Error_GetCode, PjrtError, int, get_code(self))
PJRT_ENTRY(Error_ForEachPayload, PjrtError *error;) { return NULL; }
