#include "replay/cancel.h"

#include <stdatomic.h>

#include "base/system.h"

// Shorter executions are left to finish, so that interrupting a training loop does not cost its state.
static const int64_t GRACE_NANOSECONDS = 1000000000;
// JAX looks for signals a few times a second while it waits. It must find this one before it finds our error,
// or the program would get that error in place of its KeyboardInterrupt.
static const int64_t HEAD_START_NANOSECONDS = 600000000;

static _Atomic int64_t interrupted_at, exited_at;

static void note_ctrl_c(void) { interrupted_at = clock_now(); }

void cancel_on_ctrl_c(void) { watch_for_ctrl_c(note_ctrl_c); }
void cancel_for_exit(void) { exited_at = clock_now(); }

Error *check_exit(const Lifetime *lifetime) {
  return exited_at >= lifetime->submitted_at ? error_new(ERROR_CANCELLED, "Python is exiting.") : NULL;
}

Error *check_cancelled(Lifetime *lifetime, PythonObject *owner) {
  TRY(check_exit(lifetime));
  int64_t interrupt = interrupted_at;
  if (interrupt < lifetime->submitted_at) return NULL;
  int64_t now = clock_now();
  if (now - lifetime->started_at < GRACE_NANOSECONDS || now - interrupt < HEAD_START_NANOSECONDS) return NULL;
  int64_t stops;
  TRY(PYTHON_CALL(owner, CALL_STOPS_ON_CTRL_C, &stops, 0));
  if (stops) return error_new(ERROR_CANCELLED, "A loop was stopped by Ctrl-C, so its results do not exist.");
  lifetime->submitted_at = interrupt + 1;
  return NULL;
}
