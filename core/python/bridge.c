#include "python/bridge.h"

#include <stdlib.h>

#include "base/system.h"

// Mirrored in anygpu/runtime/core/bridge.py.
typedef struct {
  void (*dispatch)(PythonCall *call);
  int (*PyGILState_Check)(void);
  int (*Py_IsInitialized)(void);
  int (*Py_AddPendingCall)(int (*)(void *), void *);
  void (*Py_DecRef)(PythonObject *);
  void (*PyErr_SetInterrupt)(void);
  int (*Py_AtExit)(void (*)(void));
} Interpreter;

typedef struct Released {
  PythonObject *object;
  struct Released *next;
} Released;

static Interpreter python;
static Mutex released_mutex = MUTEX_INITIALIZER;
static Released *released;
static bool drop_is_scheduled;

EXPORT void anygpu_connect(const Interpreter *interpreter) { python = *interpreter; }

Error *python_call(PythonObject *receiver, PythonMethod method, const int64_t arguments[4], int64_t *result) {
  if (!python.Py_IsInitialized()) return error_new(ERROR_CANCELLED, "Python is exiting.");
  PythonCall call = {.method = method, .receiver = receiver};
  for (size_t i = 0; i < 4; i++) call.arguments[i] = arguments[i];
  python.dispatch(&call);
  if (result) *result = call.result;
  if (call.finished) return call.error;
  // The exception cannot pass through C, so it is raised anew once the caller is back in Python.
  python.PyErr_SetInterrupt();
  error_free(call.error);
  return error_new(ERROR_CANCELLED, "Interrupted by Ctrl-C.");
}

Error *python_call_for_bytes(PythonObject *receiver, PythonMethod method, Bytes *bytes) {
  int64_t address;
  TRY(PYTHON_CALL(receiver, method, &address, 0));
  *bytes = *(Bytes *)(intptr_t)address;
  free((void *)(intptr_t)address);
  return NULL;
}

bool python_holds_gil(void) { return python.PyGILState_Check(); }

static int drop_released(void *unused) {
  (void)unused;
  mutex_lock(&released_mutex);
  Released *list = released;
  released = NULL;
  drop_is_scheduled = false;
  mutex_unlock(&released_mutex);
  for (Released *next; list; list = next) {
    next = list->next;
    python.Py_DecRef(list->object);
    free(list);
  }
  return 0;
}

void python_release(PythonObject *object) {
  if (!object || !python.Py_IsInitialized()) return;
  Released *entry = NEW(Released);
  mutex_lock(&released_mutex);
  *entry = (Released){object, released};
  released = entry;
  // Python's queue of pending calls is short. If it is full, the next release tries again.
  if (!drop_is_scheduled) drop_is_scheduled = python.Py_AddPendingCall(drop_released, NULL) == 0;
  mutex_unlock(&released_mutex);
}

void python_at_exit(void (*run)(void)) { python.Py_AtExit(run); }
