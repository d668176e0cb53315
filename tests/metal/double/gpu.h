// Runs a kernel's threads as fibers, one threadgroup at a time.
#pragma once

#include "threads.h"

stand_in::Meet meet;

// One at a time, from any thread.
void run_grid(const stand_in::Kernel &kernel, void *const *arguments, const unsigned *groups, const unsigned *size);
