#include "replay/exchange.h"

#include <stdlib.h>

#include "base/counters.h"

enum { BOX_ALIGNMENT = 64 };

// One of this host's devices in the exchange under way. Python sees these, and anygpu/runtime/executable.py
// mirrors them. The boxes are host copies, with the offsets of the source and of the target.
typedef struct {
  Box outbox, inbox;
  Block *source;
} Seat;

struct Meeting {
  Mutex mutex;
  Condition changed;
  size_t size, arrived, left;
  int64_t round;
  Error *failure;
  Event *previous, *ended;  // only for a meeting that is in line
  Seat seats[];
};

static Event *last_in_line;  // under the submission lock

Meeting *meeting_new(const Program *program) {
  Meeting *meeting = new_zeroed(1, sizeof(Meeting) + program->placement_count * sizeof(Seat));
  meeting->size = program->placement_count;
  mutex_init(&meeting->mutex);
  condition_init(&meeting->changed);
  return meeting;
}

void meeting_leave(Meeting *meeting, const Error *error) {
  mutex_lock(&meeting->mutex);
  if (!meeting->failure) meeting->failure = error_copy(error);
  bool is_last = ++meeting->left == meeting->size;
  condition_broadcast(&meeting->changed);
  mutex_unlock(&meeting->mutex);
  if (!is_last) return;
  if (meeting->previous) event_release(meeting->previous);
  if (meeting->ended) event_end(meeting->ended, NULL);
  error_free(meeting->failure);
  free(meeting);
}

void meeting_get_in_line(Meeting *meeting) {
  meeting->previous = last_in_line;
  meeting->ended = event_new();
  last_in_line = event_retain(meeting->ended);
}

void meeting_wait_for_turn(Meeting *meeting) {
  if (meeting->previous) error_free(event_wait(meeting->previous));
}

void meetings_finish_line(void) {
  lock_submission_order();
  Event *last = last_in_line ? event_retain(last_in_line) : NULL;
  unlock_submission_order();
  if (!last) return;
  error_free(event_wait(last));
  event_release(last);
}

// Waits for every device that has not left, even after a failure: until then they may be reading our source.
static Error *meet(Meeting *meeting, Error *error) {
  mutex_lock(&meeting->mutex);
  if (!meeting->failure) meeting->failure = error_copy(error);
  int64_t round = meeting->round;
  meeting->arrived++;
  while (meeting->round == round && meeting->arrived + meeting->left < meeting->size)
    condition_wait(&meeting->changed, &meeting->mutex);
  if (meeting->round == round) {
    if (meeting->left && !meeting->failure)
      meeting->failure = error_new(ERROR_FAILED_PRECONDITION, "A collective was reached by only some of the devices.");
    meeting->arrived = 0;
    meeting->round++;
    condition_broadcast(&meeting->changed);
  }
  if (!error) error = error_copy(meeting->failure);
  mutex_unlock(&meeting->mutex);
  return error;
}

// NULL for a device on another host.
static const Placement *find_placement(const Program *program, int64_t number) {
  for (size_t i = 0; i < program->placement_count; i++)
    if (program->placements[i].number == number) return &program->placements[i];
  return NULL;
}

static Seat *seat_of(const Replay *replay, const Placement *placement) {
  return &replay->meeting->seats[placement - replay->program->placements];
}

static bool shares_card(const Replay *replay, const Placement *other) {
  return other && other->device->pool.device == replay->placement->device->pool.device;
}

static Error *grow(Box *box, size_t needed) {
  if (needed <= box->size) return NULL;
  free(box->allocation);
  *box = (Box){0};
  TRY(host_allocate(needed + BOX_ALIGNMENT, &box->allocation));
  box->data = (char *)box->allocation + (BOX_ALIGNMENT - (uintptr_t)box->allocation % BOX_ALIGNMENT);
  box->size = needed;
  return NULL;
}

typedef struct {
  size_t start, end;
} Span;

static void cover(Span *span, int64_t offset, int64_t size) {
  if (!span->end || (size_t)offset < span->start) span->start = (size_t)offset;
  if ((size_t)(offset + size) > span->end) span->end = (size_t)(offset + size);
}

#define FOR_EACH_TRANSFER(transfer, step)                                              \
  for (const ExchangeTransfer *transfer = (const ExchangeTransfer *)(step)->first.items; \
       (const int64_t *)transfer < (step)->first.items + (step)->first.count; transfer++)

static Error *offer(Replay *replay, const Step *step) {
  Span leaving = {0}, arriving = {0};
  FOR_EACH_TRANSFER(transfer, step) {
    int64_t number = replay->placement->number;
    if (transfer->sender == number && !shares_card(replay, find_placement(replay->program, transfer->receiver)))
      cover(&leaving, transfer->source_offset, transfer->size);
    if (transfer->receiver == number && !find_placement(replay->program, transfer->sender))
      cover(&arriving, transfer->target_offset, transfer->size);
  }
  Device *device = replay->placement->device;
  TRY(grow(&device->inbox, arriving.end));
  TRY(grow(&device->outbox, leaving.end));
  Seat *seat = seat_of(replay, replay->placement);
  *seat = (Seat){device->outbox, device->inbox, replay->slots[step->exchange->source]};
  if (!leaving.end) return NULL;
  return queue_read(replay->queue, seat->source, leaving.start, seat->outbox.data + leaving.start,
                    leaving.end - leaving.start);
}

static Error *collect(Replay *replay, const Step *step) {
  Block *target = replay->slots[step->exchange->target];
  FOR_EACH_TRANSFER(transfer, step) {
    if (transfer->receiver != replay->placement->number) continue;
    size_t from = (size_t)transfer->source_offset, to = (size_t)transfer->target_offset, size = (size_t)transfer->size;
    const Placement *sender = find_placement(replay->program, transfer->sender);
    if (shares_card(replay, sender)) {
      TRY(queue_copy(replay->queue, target, to, seat_of(replay, sender)->source, from, size));
    } else {
      const char *host =
          sender ? seat_of(replay, sender)->outbox.data + from : seat_of(replay, replay->placement)->inbox.data + to;
      TRY(queue_write(replay->queue, target, to, host, size));
    }
  }
  return NULL;
}

static bool crosses_hosts(const Replay *replay, const Step *step) {
  FOR_EACH_TRANSFER(transfer, step) {
    if (!find_placement(replay->program, transfer->sender) || !find_placement(replay->program, transfer->receiver))
      return true;
  }
  return false;
}

Error *run_exchange(Replay *replay, const Step *step) {
  Meeting *meeting = replay->meeting;
  bool leads = replay->placement == replay->program->placements;
  COUNT(exchanges, leads);
  TRY(meet(meeting, queue_finish(replay->queue, offer(replay, step))));
  if (crosses_hosts(replay, step))
    TRY(meet(meeting, leads ? PYTHON_CALL(replay->program->owner, CALL_EXCHANGE, NULL, step->exchange->number,
                                          ADDRESS(meeting->seats))
                            : NULL));
  return meet(meeting, queue_finish(replay->queue, collect(replay, step)));
}
