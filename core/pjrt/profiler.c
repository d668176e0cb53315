// PJRT's extension for `jax.profiler`. Python records the launches and writes the trace.
#include "pjrt/objects.h"

typedef struct {
  Bytes trace;
} Profiler;

static PythonObject *recorder;

// Takes the reference, and keeps it.
EXPORT void anygpu_set_recorder(PythonObject *object) { recorder = object; }

// Unlike PJRT's own structs, these have no extension pointer.
typedef struct { size_t struct_size; void *unused; Error *error; const char *message; size_t size; } MessageArgs;
typedef struct { size_t struct_size; void *unused; Error *error; int code; } CodeArgs;
typedef struct { size_t struct_size; Bytes options; Profiler *profiler; } CreateArgs;
typedef struct { size_t struct_size; Profiler *profiler; char *buffer; size_t size; } ProfilerArgs;

static void destroy_error(CodeArgs *args) { error_free(args->error); }

static void get_message(MessageArgs *args) { args->size = strlen(args->message = args->error->message); }

static Error *get_code(CodeArgs *args) {
  args->code = (int)args->error->code;
  return NULL;
}

static Error *create(CreateArgs *args) {
  args->profiler = NEW(Profiler);
  return NULL;
}

static Error *destroy(ProfilerArgs *args) {
  if (args->profiler) free(args->profiler->trace.data);
  free(args->profiler);
  return NULL;
}

static Error *start(ProfilerArgs *args) {
  (void)args;
  return PYTHON_CALL(recorder, CALL_START_TRACE, NULL, 0);
}

static Error *stop(ProfilerArgs *args) {
  (void)args;
  return PYTHON_CALL(recorder, CALL_STOP_TRACE, NULL, 0);
}

// The header has the caller ask twice, and bring a buffer the second time. jaxlib asks once, and reads ours.
static Error *collect(ProfilerArgs *args) {
  Bytes *trace = &args->profiler->trace;
  if (!trace->data) TRY(python_call_for_bytes(recorder, CALL_COLLECT_TRACE, trace));
  if (args->buffer && args->buffer != trace->data) memcpy(args->buffer, trace->data, trace->size);
  else args->buffer = trace->data;
  args->size = trace->size;
  return NULL;
}

const struct ProfilerApi {
  size_t struct_size;
  void *unused;
  void (*destroy_error)(CodeArgs *);
  void (*get_message)(MessageArgs *);
  Error *(*get_code)(CodeArgs *), *(*create)(CreateArgs *);
  Error *(*destroy)(ProfilerArgs *), *(*start)(ProfilerArgs *), *(*stop)(ProfilerArgs *), *(*collect)(ProfilerArgs *);
  void *streaming[3];  // which we do not offer
} profiler_api = {offsetof(struct ProfilerApi, streaming), NULL, destroy_error, get_message, get_code, create,
                  destroy, start, stop, collect, {NULL}};
