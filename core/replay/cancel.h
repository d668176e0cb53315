// When work that is under way should stop: after Ctrl-C, and when the interpreter exits.
#pragma once

#include "python/bridge.h"

typedef struct {
  int64_t submitted_at, started_at;
} Lifetime;

void cancel_on_ctrl_c(void);
// Cancels whatever has been submitted so far.
void cancel_for_exit(void);

Error *check_exit(const Lifetime *lifetime);
// For each turn of a loop. `owner` is asked whether Ctrl-C raises KeyboardInterrupt or has a handler of the user's.
Error *check_cancelled(Lifetime *lifetime, PythonObject *owner);
