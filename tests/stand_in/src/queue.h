// The device's queue of work, as the host sees it, and the count of the times that the host waited for it.
//
// A kernel really runs when it is launched. But the host is not told so until it has waited, or has asked
// and then gone on with other work. Until then an event is incomplete, and a non-blocking copy has not arrived.
// All streams of a process are one queue.
#pragma once
#include <ATen/core/Tensor.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <chrono>
#include <future>
#include <thread>

#include "memory.h"

namespace stand_in {

inline std::atomic<long> launched = 0, completed = 0, host_waits = 0;
inline std::atomic<int> sync_debug_mode = 0;
inline std::atomic<bool> has_asserted = false;

// A collective that later kernels must follow, and the tensors that it works on.
struct Dependency {
  std::shared_future<void> end;
  std::vector<at::Tensor> tensors;
  bool has_ended() const { return end.wait_for(std::chrono::seconds(0)) == std::future_status::ready; }
};
// A non-blocking copy to the host that has yet to arrive.
struct Delivery {
  long number;
  at::Tensor to, from;
};
// Tensors are never freed under this lock, since that may need the GIL.
inline std::mutex queue_lock;
inline auto& dependencies = *new std::vector<Dependency>;
inline auto& deliveries = *new std::vector<Delivery>;

template <class T>
std::vector<T> copy_of(const std::vector<T>& shared) {
  std::lock_guard held(queue_lock);
  return shared;
}

template <class T>
std::vector<T> take_from(std::vector<T>& shared, auto is_due) {
  std::lock_guard held(queue_lock);
  auto due = std::stable_partition(shared.begin(), shared.end(), std::not_fn(is_due));
  std::vector<T> taken(due, shared.end());
  shared.erase(due, shared.end());
  return taken;
}

inline void check_context() {
  TORCH_CHECK(!has_asserted, "CUDA error: device-side assert triggered");
}

// A real GPU queues about a thousand launches behind an unanswered collective. This one blocks in the first.
inline void follow_collectives() {
  for (auto& each : copy_of(dependencies)) each.end.wait();
  take_from(dependencies, std::mem_fn(&Dependency::has_ended));
}

inline long launch() {
  check_context();
  follow_collectives();
  return ++launched;
}

inline void deliver(long up_to) {
  for (auto& each : take_from(deliveries, [&](const Delivery& copy) { return copy.number <= up_to; }))
    each.to.copy_(each.from);
}

inline void complete(long up_to) {
  completed = std::max(completed.load(), up_to);
  deliver(up_to);
}

inline void wait_for(long up_to) {
  TORCH_CHECK(sync_debug_mode != 2, "called a synchronizing CUDA operation");
  check_context();
  follow_collectives();
  ++host_waits;
  complete(up_to);
}

// A place in the queue. Asking for it again and again, with no launch in between, counts as a wait.
struct Event {
  static constexpr int QUERIES_IN_A_WAIT = 8;
  long place = launched;
  std::chrono::steady_clock::time_point time = std::chrono::steady_clock::now();
  long first_asked_at = -1;
  int queries = 0;

  bool query() {
    check_context();
    if (place <= completed) return true;
    if (first_asked_at < 0) first_asked_at = launched;
    bool has_gone_on = launched > first_asked_at;
    if (!has_gone_on && ++queries == QUERIES_IN_A_WAIT) ++host_waits;
    auto collectives = copy_of(dependencies);
    if (!std::ranges::all_of(collectives, &Dependency::has_ended)) return false;
    if (!has_gone_on && queries < QUERIES_IN_A_WAIT) return false;
    complete(place);
    return true;
  }
};

struct Guard final : impl::DeviceGuardImplInterface {
  static inline thread_local StreamId current_streams[cards::COUNT] = {};
  static inline std::atomic<StreamId> streams_made = 0;

  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return cards::visible().size(); }
  Device getDevice() const override { return {kCUDA, current_device}; }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override { current_device = filled(device).index(); }
  Device exchangeDevice(Device device) const override {
    return {kCUDA, std::exchange(current_device, filled(device).index())};
  }

  Stream getStream(Device device) const override { return stream(device, current_streams[filled(device).index()]); }
  Stream getDefaultStream(Device device) const override { return stream(device, 0); }
  Stream getNewStream(Device device, int) const override { return stream(device, ++streams_made); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getNewStream(device, 0); }
  Stream exchangeStream(Stream next) const override {
    return stream(next.device(), std::exchange(current_streams[next.device_index()], next.id()));
  }
  bool queryStream(const Stream&) const override { return Event().query(); }
  void synchronizeStream(const Stream&) const override { wait_for(launched); }
  void synchronizeDevice(DeviceIndex) const override { wait_for(launched); }

  void record(void** event, const Stream&, DeviceIndex, EventFlag) const override {
    check_context();
    destroyEvent(std::exchange(*event, new Event), 0);
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }
  void block(void*, const Stream&) const override {}
  bool queryEvent(void* event) const override { return !event || static_cast<Event*>(event)->query(); }
  void synchronizeEvent(void* event) const override {
    if (event && static_cast<Event*>(event)->place > completed) wait_for(static_cast<Event*>(event)->place);
  }
  double elapsedTime(void* start, void* end, DeviceIndex) const override {
    auto span = static_cast<Event*>(end)->time - static_cast<Event*>(start)->time;
    return std::chrono::duration<double, std::milli>(span).count();
  }

  Device filled(Device device) const { return device.has_index() ? device : getDevice(); }
  Stream stream(Device device, StreamId id) const { return Stream(Stream::UNSAFE, filled(device), id); }
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard)

}  // namespace stand_in
