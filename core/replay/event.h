// Something that ends once, well or with an error. PJRT's events are these.
#pragma once

#include <stdbool.h>

#include "base/error.h"

typedef struct Event Event;

Event *event_new(void);
Event *event_ended(Error *error);
Event *event_retain(Event *event);
void event_release(Event *event);

// Takes the error and one reference, and runs the listeners on this thread.
void event_end(Event *event, Error *error);
bool event_has_ended(Event *event);
// Both give the caller a copy of the error.
Error *event_wait(Event *event);
void event_listen(Event *event, void (*listener)(Error *error, void *argument), void *argument);
