// The order is as unkind as Metal allows: each SIMD-group runs on to the next barrier before another moves, and
// the direction changes at every barrier and threadgroup.
#include "gpu.h"

#include <string.h>
#include <sys/mman.h>
#include <xmmintrin.h>

#include "reject.h"

using namespace stand_in;

// Saves the callee's registers and stack in `from`, and goes on where `to` left off.
extern "C" void switch_fiber(void **from, void *to);
asm(R"(
  .text
  .hidden switch_fiber
switch_fiber:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
)");

namespace {

enum { MAX_THREADS = 1024, SAVED_REGISTERS = 6, STACK_BYTES = 256 << 20, ENDED = -1, FLUSH_DENORMALS = 0x8040 };

struct Fiber {
  Thread thread;
  void *stack;
  int line;
  Combine *combine;
};

const Kernel *kernel;
Fiber fibers[MAX_THREADS], *running, *last_to_run;
void *parts[MAX_THREADS];
void *scheduler;
int direction = 1;

void run_fiber() {
  kernel->run(running->thread);
  meet(ENDED, nullptr, nullptr);
}

void start(Fiber &fiber, unsigned count) {
  static char *stacks =
      (char *)mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  // An odd number of cache lines apart, or all the stacks would fight over one set of the cache.
  size_t share = (STACK_BYTES / count / 4096 - 1) * 4096 + 5 * 64;
  void **top = (void **)(stacks + share * (fiber.thread.index + 1)) - 2;
  *top = (void *)run_fiber;
  fiber.stack = top - SAVED_REGISTERS;
}

// Until all its threads are at one barrier, or have ended.
void run_simd_group(unsigned first, unsigned count) {
  for (Fiber *lanes = fibers + first;;) {
    running = direction > 0 ? lanes : lanes + count - 1;
    last_to_run = direction > 0 ? lanes + count - 1 : lanes;
    switch_fiber(&scheduler, running->stack);
    for (unsigned lane = 1; lane < count; lane++)
      if (lanes[lane].line != lanes->line || lanes[lane].combine != lanes->combine)
        reject("the threads of a SIMD-group wait at different lines, %d and %d", lanes->line, lanes[lane].line);
    if (!lanes->combine) return;
    if (!lanes->combine(parts + first, count)) reject("a SIMD-group's threads disagree at line %d", lanes->line);
  }
}

void run_group(unsigned count) {
  memset(kernel->threadgroup_start, 0xff, kernel->threadgroup_end - kernel->threadgroup_start);
  direction = -direction;
  if (!kernel->meets) {
    for (unsigned i = 0; i < count; i++) kernel->run(fibers[direction > 0 ? i : count - 1 - i].thread);
    return;
  }
  for (unsigned i = 0; i < count; i++) start(fibers[i], count);
  for (unsigned simd_groups = (count - 1) / SIMD_WIDTH + 1;; direction = -direction) {
    for (unsigned i = 0; i < simd_groups; i++) {
      unsigned first = (direction > 0 ? i : simd_groups - 1 - i) * SIMD_WIDTH;
      run_simd_group(first, count - first < SIMD_WIDTH ? count - first : SIMD_WIDTH);
    }
    for (unsigned first = 0; first < count; first += SIMD_WIDTH)
      if (fibers[first].line != fibers->line)
        reject("the threads of a threadgroup wait at different lines, %d and %d", fibers->line, fibers[first].line);
    if (fibers->line == ENDED) return;
  }
}

void unflatten(size_t number, const unsigned *sizes, unsigned *position) {
  for (int axis = 0; axis < 3; number /= sizes[axis++]) position[axis] = number % sizes[axis];
}

}  // namespace

void meet(int line, Combine *combine, void *part) {
  Fiber *fiber = running;
  fiber->line = line;
  fiber->combine = combine;
  parts[fiber->thread.index] = part;
  switch_fiber(&fiber->stack, fiber == last_to_run ? scheduler : (running += direction)->stack);
}

void run_grid(const Kernel &launched, void *const *arguments, const unsigned *groups, const unsigned *size) {
  unsigned count = size[0] * size[1] * size[2], modes = _mm_getcsr();
  kernel = &launched;
  for (unsigned i = 0; i < count; i++) {
    fibers[i].thread = {{}, {}, {size[0], size[1], size[2]}, {groups[0], groups[1], groups[2]}, i, arguments};
    unflatten(i, size, fibers[i].thread.position);
  }
  _mm_setcsr(modes | FLUSH_DENORMALS);  // as Apple's GPUs do
  for (size_t number = (size_t)groups[0] * groups[1] * groups[2]; number--;) {
    unsigned group[3];
    unflatten(number, groups, group);
    for (unsigned i = 0; i < count; i++) memcpy(fibers[i].thread.group, group, sizeof group);
    run_group(count);
  }
  _mm_setcsr(modes);
}
