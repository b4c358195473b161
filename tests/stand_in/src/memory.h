// Device memory, which is host memory that is counted as torch's caching allocator and the driver count it.
#pragma once
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>

#include <cstring>
#include <map>
#include <mutex>

#include "cards.h"

namespace stand_in {
using namespace c10;

constexpr long BLOCK_BYTES = 512, SEGMENT_BYTES = 2L << 20, CONTEXT_BYTES = 256L << 20;
inline long round_up(long bytes, long unit) { return (bytes + unit - 1) / unit * unit; }

inline thread_local DeviceIndex current_device = 0;

// This process's use of one card. The cache has no fragments: any free bytes in it will do for a block.
struct Context {
  int card = -1;
  CachingAllocator::Stat allocated, reserved;
  long quota = cards::BYTES;

  // Takes memory from the card, or with a negative number gives it back.
  bool take(long bytes) {
    if (bytes > 0 && cards::used(card) + bytes > cards::BYTES) return false;
    cards::own().bytes[card] += bytes;
    return true;
  }
};
inline Context contexts[cards::COUNT];
inline std::mutex memory_lock;

// The first use of a card opens a context, which takes memory there.
inline Context& context(DeviceIndex index) {
  static std::mutex opening;
  std::lock_guard held(opening);
  TORCH_CHECK(0 <= index && index < cards::COUNT, "CUDA error: invalid device ordinal");
  if (contexts[index].card < 0) {
    auto visible = cards::visible();
    TORCH_CHECK(index < std::ssize(visible), "CUDA error: invalid device ordinal");
    contexts[index].card = visible[index];
    contexts[index].take(CONTEXT_BYTES);
  }
  return contexts[index];
}

struct DeviceMemory final : DeviceAllocator {
  struct Block {
    void* data;
    long bytes;
    Context* owner;
  };

  DataPtr allocate(size_t wanted) override {
    Device device(kCUDA, current_device);
    if (!wanted) return {nullptr, device};
    Context& here = context(current_device);
    long bytes = round_up(wanted, BLOCK_BYTES);
    std::lock_guard held(memory_lock);
    long more = round_up(here.allocated.current + bytes, SEGMENT_BYTES) - here.reserved.current;
    if (more > 0) {
      TORCH_CHECK_WITH(OutOfMemoryError, here.reserved.current + more <= here.quota && here.take(more),
                       "CUDA out of memory. Tried to allocate ", wanted, " bytes.");
      here.reserved.increase(more);
    }
    here.allocated.increase(bytes);
    auto* block = new Block{aligned_alloc(64, bytes), bytes, &here};
    return {block->data, block, release, device};
  }

  static void release(void* pointer) {
    std::unique_ptr<Block> block(static_cast<Block*>(pointer));
    free(block->data);
    std::lock_guard held(memory_lock);
    block->owner->allocated.decrease(block->bytes);
  }

  void emptyCache(MempoolId_t) override {
    std::lock_guard held(memory_lock);
    for (Context& each : contexts)
      if (long spare = each.reserved.current - round_up(each.allocated.current, SEGMENT_BYTES)) {
        each.take(-spare);
        each.reserved.decrease(spare);
      }
  }

  CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex index) override {
    CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0] = stats.active_bytes[0] = stats.requested_bytes[0] = contexts[index].allocated;
    stats.reserved_bytes[0] = contexts[index].reserved;
    return stats;
  }

  void resetPeakStats(DeviceIndex index) override {
    contexts[index].allocated.reset_peak();
    contexts[index].reserved.reset_peak();
  }

  std::pair<size_t, size_t> getMemoryInfo(DeviceIndex index) override {
    return {cards::BYTES - cards::used(context(index).card), cards::BYTES};
  }

  bool initialized() override { return true; }
  void recordStream(const DataPtr&, Stream) override {}
  void resetAccumulatedStats(DeviceIndex) override {}
  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }
};
inline DeviceMemory& device_memory = *new DeviceMemory;
REGISTER_ALLOCATOR(kCUDA, &device_memory)

// Host memory that remembers that it was asked for as pinned.
struct PinnedMemory final : Allocator {
  static inline auto& sizes = *new std::map<const char*, size_t>;

  DataPtr allocate(size_t bytes) override {
    auto* data = static_cast<char*>(aligned_alloc(64, round_up(bytes + 1, 64)));
    std::lock_guard held(memory_lock);
    sizes[data] = bytes;
    return {data, data, release, kCPU};
  }

  static void release(void* data) {
    std::lock_guard held(memory_lock);
    sizes.erase(static_cast<char*>(data));
    free(data);
  }

  static bool holds(const void* pointer) {
    std::lock_guard held(memory_lock);
    auto after = sizes.upper_bound(static_cast<const char*>(pointer));
    return after != sizes.begin() && pointer <= std::prev(after)->first + std::prev(after)->second;
  }

  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }
};
inline PinnedMemory& pinned_memory = *new PinnedMemory;

}  // namespace stand_in
