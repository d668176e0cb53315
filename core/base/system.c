#define _GNU_SOURCE  // for dladdr
#include "base/system.h"

#include <stdlib.h>

// Python callbacks run on our threads, and expect as much stack as a main thread has.
enum { THREAD_STACK_BYTES = 16 << 20 };

typedef struct {
  void (*run)(void *);
  void *argument;
} ThreadStart;

static ThreadStart *new_start(void (*run)(void *), void *argument) {
  ThreadStart *start = NEW(ThreadStart);
  *start = (ThreadStart){run, argument};
  return start;
}

static void run_start(ThreadStart *owned) {
  ThreadStart start = *owned;
  free(owned);
  start.run(start.argument);
}

static void (*volatile on_ctrl_c)(void);

#ifdef _WIN32
#include <windows.h>

void mutex_init(Mutex *mutex) { InitializeSRWLock((SRWLOCK *)mutex); }
void mutex_lock(Mutex *mutex) { AcquireSRWLockExclusive((SRWLOCK *)mutex); }
void mutex_unlock(Mutex *mutex) { ReleaseSRWLockExclusive((SRWLOCK *)mutex); }
void condition_init(Condition *condition) { InitializeConditionVariable((CONDITION_VARIABLE *)condition); }
void condition_broadcast(Condition *condition) { WakeAllConditionVariable((CONDITION_VARIABLE *)condition); }

void condition_wait(Condition *condition, Mutex *mutex) {
  SleepConditionVariableSRW((CONDITION_VARIABLE *)condition, (SRWLOCK *)mutex, INFINITE, 0);
}

static DWORD WINAPI thread_main(void *start) {
  run_start(start);
  return 0;
}

Error *thread_start(void (*run)(void *), void *argument) {
  ThreadStart *start = new_start(run, argument);
  HANDLE thread = CreateThread(NULL, THREAD_STACK_BYTES, thread_main, start, STACK_SIZE_PARAM_IS_A_RESERVATION, NULL);
  if (thread) {
    CloseHandle(thread);
    return NULL;
  }
  free(start);
  return error_new(ERROR_RESOURCE_EXHAUSTED, "Cannot start a thread (Windows error %lu).", GetLastError());
}

// Sleep lasts until the next tick of a 64 Hz timer, and this kind of timer does not wait for that.
void thread_nap(int64_t nanoseconds) {
  enum { HIGH_RESOLUTION = 2 };
  HANDLE timer = CreateWaitableTimerExW(NULL, NULL, HIGH_RESOLUTION, TIMER_ALL_ACCESS);
  LARGE_INTEGER due = {.QuadPart = -nanoseconds / 100};
  if (timer && SetWaitableTimer(timer, &due, 0, NULL, NULL, FALSE)) WaitForSingleObject(timer, INFINITE);
  if (timer) CloseHandle(timer);
}

int64_t clock_now(void) {
  LARGE_INTEGER ticks, rate;
  QueryPerformanceCounter(&ticks);
  QueryPerformanceFrequency(&rate);
  int64_t seconds = ticks.QuadPart / rate.QuadPart, rest = ticks.QuadPart % rate.QuadPart;
  return seconds * 1000000000 + rest * 1000000000 / rate.QuadPart;
}

Error *library_open(const char *path, void **library) {
  int length = MultiByteToWideChar(CP_UTF8, 0, path, -1, NULL, 0);
  wchar_t *wide = NEW_ARRAY(wchar_t, (size_t)length + 1);
  MultiByteToWideChar(CP_UTF8, 0, path, -1, wide, length);
  // With a full path, the library's own folder is searched for what it depends on.
  *library = LoadLibraryExW(wide, NULL, wcspbrk(wide, L"\\/") ? LOAD_WITH_ALTERED_SEARCH_PATH : 0);
  DWORD code = GetLastError();
  free(wide);
  return *library ? NULL : error_new(ERROR_NOT_FOUND, "%s cannot be loaded (Windows error %lu)", path, code);
}

void *library_symbol(void *library, const char *name) { return (void *)GetProcAddress(library, name); }

static BOOL WINAPI handle_console_event(DWORD event) {
  if (event == CTRL_C_EVENT) on_ctrl_c();
  return FALSE;  // the next handler is Python's
}

void watch_for_ctrl_c(void (*notify)(void)) {
  if (on_ctrl_c) return;
  on_ctrl_c = notify;
  SetConsoleCtrlHandler(handle_console_event, TRUE);
}

SignalHandlers *signal_handlers_save(void) { return NULL; }
void signal_handlers_restore(SignalHandlers *saved) { (void)saved; }
void watch_for_forks(void (*notify)(void)) { (void)notify; }
void skip_destructors_at_exit(void) {}

#else
#include <dlfcn.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

void mutex_init(Mutex *mutex) { pthread_mutex_init(mutex, NULL); }
void mutex_lock(Mutex *mutex) { pthread_mutex_lock(mutex); }
void mutex_unlock(Mutex *mutex) { pthread_mutex_unlock(mutex); }
void condition_init(Condition *condition) { pthread_cond_init(condition, NULL); }
void condition_wait(Condition *condition, Mutex *mutex) { pthread_cond_wait(condition, mutex); }
void condition_broadcast(Condition *condition) { pthread_cond_broadcast(condition); }

static void *thread_main(void *start) {
  run_start(start);
  return NULL;
}

Error *thread_start(void (*run)(void *), void *argument) {
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, THREAD_STACK_BYTES);
  pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
  ThreadStart *start = new_start(run, argument);
  pthread_t thread;
  int code = pthread_create(&thread, &attributes, thread_main, start);
  pthread_attr_destroy(&attributes);
  if (!code) return NULL;
  free(start);
  return error_new(ERROR_RESOURCE_EXHAUSTED, "Cannot start a thread: %s.", strerror(code));
}

void thread_nap(int64_t nanoseconds) {
  nanosleep(&(struct timespec){nanoseconds / 1000000000, nanoseconds % 1000000000}, NULL);
}

int64_t clock_now(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

Error *library_open(const char *path, void **library) {
  *library = dlopen(path, RTLD_LAZY | RTLD_LOCAL);
  return *library ? NULL : error_new(ERROR_NOT_FOUND, "%s", dlerror());
}

void *library_symbol(void *library, const char *name) { return dlsym(library, name); }

static void (*volatile python_handler)(int);

static void handle_signal(int number) {
  on_ctrl_c();
  python_handler(number);
}

void watch_for_ctrl_c(void (*notify)(void)) {
  struct sigaction action;
  sigaction(SIGINT, NULL, &action);
  if ((action.sa_flags & SA_SIGINFO) || action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN) return;
  // The first handler that we see is Python's. A later one is a driver's, which passes the signal on to ours:
  // wrapping that one too would make a circle.
  if (!python_handler) python_handler = action.sa_handler;
  if (action.sa_handler != python_handler) return;
  on_ctrl_c = notify;
  action.sa_handler = handle_signal;
  sigaction(SIGINT, &action, NULL);
}

// Those of faults stay with the driver, which may need them: PoCL survives a division by zero so.
static const int KEPT_SIGNALS[] = {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGPIPE, SIGXCPU, SIGXFSZ};
enum { KEPT_SIGNAL_COUNT = sizeof KEPT_SIGNALS / sizeof *KEPT_SIGNALS };

struct SignalHandlers {
  struct sigaction actions[KEPT_SIGNAL_COUNT];
};

SignalHandlers *signal_handlers_save(void) {
  SignalHandlers *saved = NEW(SignalHandlers);
  for (int i = 0; i < KEPT_SIGNAL_COUNT; i++) sigaction(KEPT_SIGNALS[i], NULL, &saved->actions[i]);
  return saved;
}

static void *library_of(void *code) {
  Dl_info info;
  return dladdr(code, &info) ? info.dli_fbase : NULL;
}

// Another thread of the script may have set a handler meanwhile, and that one stays.
static bool is_a_drivers(void (*handler)(int)) {
  void *library = handler == SIG_DFL || handler == SIG_IGN ? NULL : library_of((void *)handler);
  return library && library != library_of(dlsym(RTLD_DEFAULT, "Py_IsInitialized")) && handler != handle_signal;
}

void signal_handlers_restore(SignalHandlers *saved) {
  for (int i = 0; i < KEPT_SIGNAL_COUNT; i++) {
    struct sigaction now;
    sigaction(KEPT_SIGNALS[i], NULL, &now);
    if (now.sa_handler != saved->actions[i].sa_handler && is_a_drivers(now.sa_handler))
      sigaction(KEPT_SIGNALS[i], &saved->actions[i], NULL);
  }
  free(saved);
}

void watch_for_forks(void (*notify)(void)) { pthread_atfork(NULL, NULL, notify); }

#ifdef __GLIBC__
static void exit_at_once(int status, void *unused) {
  (void)unused;
  fflush(NULL);
  _Exit(status);
}

void skip_destructors_at_exit(void) { on_exit(exit_at_once, NULL); }
#else
void skip_destructors_at_exit(void) {}
#endif
#endif
