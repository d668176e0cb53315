#include "replay/event.h"

#include <stdlib.h>

#include "base/references.h"
#include "base/system.h"

typedef struct Listener {
  void (*call)(Error *error, void *argument);
  void *argument;
  struct Listener *next;
} Listener;

struct Event {
  References references;
  Mutex mutex;
  Condition changed;
  atomic_bool has_ended;
  Error *error;
  Listener *listeners;
};

Event *event_new(void) {
  Event *event = NEW(Event);
  event->references = 1;
  mutex_init(&event->mutex);
  condition_init(&event->changed);
  return event;
}

Event *event_ended(Error *error) {
  Event *event = event_new();
  event->error = error;
  event->has_ended = true;
  return event;
}

Event *event_retain(Event *event) {
  reference_add(&event->references);
  return event;
}

void event_release(Event *event) {
  if (!event || !reference_drop(&event->references)) return;
  error_free(event->error);
  free(event);
}

void event_end(Event *event, Error *error) {
  mutex_lock(&event->mutex);
  event->error = error;
  event->has_ended = true;
  Listener *listener = event->listeners;
  condition_broadcast(&event->changed);
  mutex_unlock(&event->mutex);
  for (Listener *next; listener; listener = next) {
    next = listener->next;
    listener->call(error_copy(error), listener->argument);
    free(listener);
  }
  event_release(event);
}

bool event_has_ended(Event *event) { return event->has_ended; }

Error *event_wait(Event *event) {
  mutex_lock(&event->mutex);
  while (!event->has_ended) condition_wait(&event->changed, &event->mutex);
  mutex_unlock(&event->mutex);
  return error_copy(event->error);
}

void event_listen(Event *event, void (*call)(Error *error, void *argument), void *argument) {
  mutex_lock(&event->mutex);
  bool has_ended = event->has_ended;
  if (!has_ended) {
    Listener *listener = NEW(Listener);
    *listener = (Listener){call, argument, event->listeners};
    event->listeners = listener;
  }
  mutex_unlock(&event->mutex);
  if (has_ended) call(error_copy(event->error), argument);
}
