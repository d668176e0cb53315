// What passes between a compiled kernel and the double that runs its threads.
#pragma once

namespace stand_in {

enum { SIMD_WIDTH = 32, ARGUMENT_SLOTS = 31 };

struct Thread {
  unsigned position[3], group[3], group_size[3], groups[3], index;
  void *const *arguments;
};

struct Kernel {
  void (*run)(const Thread &thread);
  unsigned slots;  // a bit for each that the kernel reads
  unsigned max_threads;
  bool meets;  // whether its threads ever wait for one another
  char *threadgroup_start, *threadgroup_end;
};

// Does a SIMD-group's operation once, given each thread's part. False if they disagree where they must agree.
typedef bool Combine(void *const *parts, unsigned count);

// Returns when the whole SIMD-group, or without `combine` the whole threadgroup, has come to this line.
typedef void Meet(int line, Combine *combine, void *part);

}  // namespace stand_in
