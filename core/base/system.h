// Threads, clocks and shared libraries, the same on POSIX and Windows.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"

#ifdef _WIN32
#define EXPORT __declspec(dllexport)
typedef struct { void *state; } Mutex;      // SRWLOCK
typedef struct { void *state; } Condition;  // CONDITION_VARIABLE
#define MUTEX_INITIALIZER {0}
#else
#include <pthread.h>
#define EXPORT __attribute__((visibility("default")))
typedef pthread_mutex_t Mutex;
typedef pthread_cond_t Condition;
#define MUTEX_INITIALIZER PTHREAD_MUTEX_INITIALIZER
#endif

// Neither a Mutex nor a Condition owns anything, so they need no destructor.
void mutex_init(Mutex *mutex);
void mutex_lock(Mutex *mutex);
void mutex_unlock(Mutex *mutex);
void condition_init(Condition *condition);
void condition_wait(Condition *condition, Mutex *mutex);
void condition_broadcast(Condition *condition);

// The thread is never joined.
Error *thread_start(void (*run)(void *), void *argument);

// Leaves the core to other threads for about this long.
void thread_nap(int64_t nanoseconds);
// Nanoseconds on a clock that never goes back. Safe in a signal handler.
int64_t clock_now(void);

// A library stays loaded for good: drivers keep threads that outlive every object of theirs. `path` is UTF-8.
Error *library_open(const char *path, void **library);
void *library_symbol(void *library, const char *name);

// Have `notify` called on Ctrl-C, before the process's own handler. Python replaces the handler whenever a
// script calls signal.signal, so this is cheap to call again.
void watch_for_ctrl_c(void (*notify)(void));

// Drivers that hold LLVM put their own handlers on the signals with which a job is told to save and stop.
// The second function undoes that, and frees what the first gave.
typedef struct SignalHandlers SignalHandlers;
SignalHandlers *signal_handlers_save(void);
void signal_handlers_restore(SignalHandlers *saved);

// Have `notify` called in the child of every later fork.
void watch_for_forks(void (*notify)(void));
// Make `exit` pass over the libraries' destructors, where the system allows: a driver's crash in a forked child.
void skip_destructors_at_exit(void);
