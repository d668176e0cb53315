// Reference counts that any thread may change.
#pragma once

#include <stdatomic.h>
#include <stdbool.h>

typedef atomic_int References;

static inline void reference_add(References *count) { atomic_fetch_add_explicit(count, 1, memory_order_relaxed); }
// True when that was the last one.
static inline bool reference_drop(References *count) { return atomic_fetch_sub(count, 1) == 1; }
