#include "pjrt/packing.h"

#include <stdlib.h>
#include <string.h>

size_t packed_size(size_t count, unsigned bits) { return (count * bits + 31) / 32 * 4; }

void pack(uint8_t *packed, const uint8_t *bytes, size_t count, unsigned bits) {
  memset(packed, 0, packed_size(count, bits));
  for (size_t i = 0; i < count; i++) packed[i * bits / 8] |= (uint8_t)((bytes[i] & ((1u << bits) - 1)) << i * bits % 8);
}

typedef struct {
  void *packed;
  uint8_t *bytes;
  size_t count;
  unsigned bits;
  Event *done;
} Unpacking;

static void unpack(Error *error, void *argument) {
  Unpacking job = *(Unpacking *)argument;
  const uint8_t *packed = job.packed;
  for (size_t i = 0; i < job.count && !error; i++)
    job.bytes[i] = (uint8_t)(packed[i * job.bits / 8] >> i * job.bits % 8 & ((1u << job.bits) - 1));
  free(job.packed);
  free(argument);
  event_end(job.done, error);
}

Event *download_unpacked(Value *value, uint8_t *bytes, size_t count, unsigned bits) {
  void *packed;
  Error *error = host_allocate(value->size, &packed);
  if (error) return event_ended(error);
  Event *done = event_new(), *downloaded = value_download(value, packed);
  Unpacking *job = NEW(Unpacking);
  *job = (Unpacking){packed, bytes, count, bits, event_retain(done)};
  event_listen(downloaded, unpack, job);
  event_release(downloaded);
  return done;
}
