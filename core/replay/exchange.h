// Where the devices of one execution meet, to pass bytes to each other and to other hosts.
#pragma once

#include "replay/replay.h"

// Each of the program's placements leaves once, with its error if it has one, and the last frees the meeting.
Meeting *meeting_new(const Program *program);
void meeting_leave(Meeting *meeting, const Error *error);

Error *run_exchange(Replay *replay, const Step *step);
