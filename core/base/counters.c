#include "base/counters.h"

#include "base/system.h"

Counters counters;

EXPORT const Counters *anygpu_counters(void) { return &counters; }
