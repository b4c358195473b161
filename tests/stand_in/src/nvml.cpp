// libnvidia-ml.so.1, as far as pynvml's callers in nbkit and torch need it.
// As on many real machines, it numbers the cards in another order than CUDA does, and ignores CUDA_VISIBLE_DEVICES.
#include <algorithm>
#include <cstdio>

#include "cards.h"

enum Status { SUCCESS = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6 };
using Handle = long;  // the card's number plus one, since a null handle means none

extern "C" {
Status nvmlInit() { return SUCCESS; }
Status nvmlInitWithFlags(unsigned) { return SUCCESS; }
Status nvmlShutdown() { return SUCCESS; }
const char* nvmlErrorString(Status) { return "The stand-in refused"; }

Status nvmlDeviceGetCount_v2(unsigned* count) {
  *count = cards::COUNT;
  return SUCCESS;
}

Status nvmlDeviceGetHandleByIndex_v2(unsigned index, Handle* handle) {
  *handle = cards::COUNT - index;
  return index < cards::COUNT ? SUCCESS : INVALID_ARGUMENT;
}

Status nvmlDeviceGetHandleByUUID(const char* uuid, Handle* handle) {
  for (*handle = 1; *handle <= cards::COUNT; ++*handle)
    if (cards::uuid(*handle - 1) == uuid) return SUCCESS;
  return NOT_FOUND;
}

Status nvmlDeviceGetUUID(Handle handle, char* text, unsigned room) {
  snprintf(text, room, "%s", cards::uuid(handle - 1).c_str());
  return SUCCESS;
}

Status nvmlDeviceGetName(Handle, char* text, unsigned room) {
  snprintf(text, room, "%s", cards::NAME);
  return SUCCESS;
}

struct Memory {
  unsigned long long total, free, used;
};
Status nvmlDeviceGetMemoryInfo(Handle handle, Memory* memory) {
  memory->total = cards::BYTES;
  memory->used = cards::used(handle - 1);
  memory->free = memory->total - memory->used;
  return SUCCESS;
}

// A fixed figure that tells the cards apart. The last card has none, like a MIG slice.
struct Utilization {
  unsigned gpu, memory;
};
Status nvmlDeviceGetUtilizationRates(Handle handle, Utilization* rates) {
  *rates = {static_cast<unsigned>(20 * handle), 0};
  return handle < cards::COUNT ? SUCCESS : NOT_SUPPORTED;
}

// Even cards are near the even cores, and odd cards near the odd ones.
Status nvmlDeviceGetCpuAffinity(Handle handle, unsigned words, unsigned long* cores) {
  std::fill_n(cores, words, 0x5555555555555555UL << (handle - 1) % 2);
  return SUCCESS;
}
}
