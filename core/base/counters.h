// What this process has done so far. Mirrored by Counters in anygpu/runtime/core/counters.py.
#pragma once

#include <stdatomic.h>
#include <stdint.h>

typedef struct {
  _Atomic int64_t executions, launches;
  _Atomic int64_t uploads, uploaded_bytes, downloads, downloaded_bytes, device_copies, device_copied_bytes;
  _Atomic int64_t decisions, host_steps, exchanges;
  _Atomic int64_t programs_built, kernels_built, programs_loaded, allocations, live_executables;
  _Atomic int64_t waits, submissions, barriers, slabs;
} Counters;

extern Counters counters;

#define COUNT(name, amount) atomic_fetch_add_explicit(&counters.name, (int64_t)(amount), memory_order_relaxed)
