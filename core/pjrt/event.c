#include "replay/event.h"

#include <stdlib.h>

#include "pjrt/abi.h"

PJRT_ENTRY(Event_Destroy, Event *event;) {
  event_release(args->event);
  return NULL;
}

PJRT_GETTER(Event_IsReady, Event, bool, event_has_ended(self))
PJRT_ENTRY(Event_Error, Event *event;) { return event_wait(args->event); }
PJRT_ENTRY(Event_Await, Event *event;) { return event_wait(args->event); }

typedef struct {
  void (*call)(PjrtError *error, void *argument);
  void *argument;
} Callback;

static void call_back(Error *error, void *owned) {
  Callback *callback = owned;
  callback->call(pjrt_error(error), callback->argument);
  free(callback);
}

PJRT_ENTRY(Event_OnReady, Event *event; Callback callback;) {
  Callback *callback = NEW(Callback);
  *callback = args->callback;
  event_listen(args->event, call_back, callback);
  return NULL;
}
