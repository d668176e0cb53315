// Starting a program on its devices.
#pragma once

#include "replay/program.h"

// One device's part in an execution.
typedef struct Run Run;

// The run takes the references in the array that `run_arguments` gives, which the caller fills.
Run *run_new(Program *program, Placement *placement);
Value **run_arguments(Run *run);
Value **run_results(Run *run);
// Ends when the run has enqueued its last step. The caller gets a reference.
Event *run_event(Run *run);
// For a run that will not be started.
void run_discard(Run *run);

// Whether there is memory for a run, if that can be known now. Asked before arguments are given up.
Error *run_check_room(const Run *run);
// Takes the runs, one for each placement. A run that fails settles its results with its error.
void runs_start(Run **runs, size_t count, bool spans_hosts);
