// NCCL, made of gloo. It keeps the ways of NCCL that a repair has to deal with:
//
// - It connects at its first use, and takes memory outside torch's allocator for that.
// - A collective returns at once, and waiting for it only makes later kernels follow it.
// - If a peer fails, a collective hangs until this rank aborts. It then ends with no error, and leaves garbage.
#pragma once
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include <deque>

#include "kernels.h"

namespace stand_in {
using c10d::ProcessGroup;

constexpr long COMMUNICATOR_BYTES = 16L << 20;

// Makes a process group of gloo. Python has the means for that.
inline auto& connect_gloo = *new std::function<intrusive_ptr<ProcessGroup>(intrusive_ptr<c10d::Store>, int, int)>;

// An entry of the flight recorder: its number, group, place in the group, name, size, and time in nanoseconds.
using Record = std::tuple<long, std::string, uint64_t, std::string, long, long>;
inline std::deque<Record> records;

struct Communicator final : c10d::Backend {
  struct Settings : Backend::Options {
    Settings() : Options("nccl") {}
    bool is_high_priority_stream = false;
    intrusive_ptr<Backend> split_from;
  };

  intrusive_ptr<c10d::Store> store;
  intrusive_ptr<Settings> settings;
  intrusive_ptr<ProcessGroup> gloo;
  Context* holder = nullptr;
  uint64_t collectives = 0;
  std::vector<Dependency> in_flight;
  std::shared_future<void> last_collective;
  std::shared_ptr<std::atomic<bool>> aborted = std::make_shared<std::atomic<bool>>(false);

  Communicator(intrusive_ptr<c10d::Store> store, int rank, int size, intrusive_ptr<Settings> settings)
      : Backend(rank, size), store(std::move(store)), settings(std::move(settings)) {}

  const std::string getBackendName() const override { return "nccl"; }
  intrusive_ptr<Options> getBackendOptions() override { return settings; }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return collectives; }
  void shutdown() override { give_memory_back(); }

  void connect(DeviceIndex device) {
    TORCH_CHECK_WITH(DistBackendError, !*aborted, "NCCL communicator was aborted on rank ", rank_, ". ");
    if (gloo) return;
    TORCH_CHECK_WITH(DistBackendError, context(device).take(COMMUNICATOR_BYTES),
                     "NCCL error: Cuda failure 2 'out of memory'");
    holder = &context(device);
    gloo = connect_gloo(store, rank_, size_);
  }

  void abort() override {
    *aborted = true;
    aborted->notify_all();
    for (int peer = 0; gloo && peer < size_; ++peer) {
      try {  // a wait that times out closes gloo's connections
        std::vector<Tensor> probe{at::detail::empty_cpu({1}, kByte)};
        if (peer != rank_) gloo->recv(probe, peer, 1 << 20)->wait(std::chrono::milliseconds(1));
      } catch (const std::exception&) {
      }
    }
    for (auto& each : take_from(in_flight, [](auto&) { return true; })) each.end.wait();
    give_memory_back();
  }

  void give_memory_back() {
    if (Context* context = std::exchange(holder, nullptr)) context->take(-COMMUNICATOR_BYTES);
  }

  // Follows what gloo has begun, on a thread of its own, since gloo's send and recv cannot be polled.
  Dependency track(intrusive_ptr<c10d::Work> work, std::vector<Tensor> tensors) {
    std::promise<void> end;
    Dependency tracked{end.get_future(), std::move(tensors)};
    std::thread([work = std::move(work), aborted = aborted, end = std::move(end)]() mutable {
      try {
        if (work) work->wait();
        else aborted->wait(false);
      } catch (const std::exception&) {
        aborted->wait(false);
      }
      end.set_value();
    }).detach();
    take_from(in_flight, std::mem_fn(&Dependency::has_ended));
    std::lock_guard held(queue_lock);
    return in_flight.emplace_back(tracked);
  }
};

struct QueuedWork final : c10d::Work {
  Dependency collective;
  std::vector<Tensor> outputs;

  QueuedWork(Dependency collective, std::vector<Tensor> outputs) : collective(collective), outputs(outputs) {}

  bool isCompleted() override { return collective.has_ended(); }
  std::vector<Tensor> result() override { return outputs; }

  bool wait(std::chrono::milliseconds) override {
    ++launched;
    std::lock_guard held(queue_lock);
    dependencies.push_back(collective);
    return true;
  }

  intrusive_ptr<ivalue::Future> getFuture() override {
    wait({});
    auto future = make_intrusive<ivalue::Future>(ListType::ofTensors());
    future->markCompleted(outputs);
    return future;
  }
};

inline std::vector<Tensor> tensors_in(ArrayRef<IValue> values) {
  std::vector<Tensor> found;
  for (const IValue& each : values) map_tensors(each, [&](const Tensor& tensor) { return found.emplace_back(tensor); });
  return found;
}

inline void record(Communicator& nccl, const std::string& name, long values) {
  std::lock_guard held(queue_lock);
  static long made = 0;
  auto now = std::chrono::system_clock::now().time_since_epoch();
  records.emplace_back(made++, nccl.getGroupUid(), nccl.collectives, name, values, now.count());
  if (records.size() > 128) records.pop_front();
}

// Any of c10d's operations, on tensors of the device. Under gloo it is over when it returns.
inline void communicate(const OperatorHandle& op, Stack* stack) {
  const auto& schema = op.schema();
  std::vector<IValue> given = torch::jit::last(*stack, schema.arguments().size()).vec();
  torch::jit::drop(*stack, given.size());
  size_t place = *schema.argumentIndexWithName("process_group");
  auto backend = given[place].toCustomClass<ProcessGroup>()->getBackend(kCUDA);
  auto* nccl = dynamic_cast<Communicator*>(backend.get());
  bool is_transfer = schema.name() == "c10d::send" || schema.name() == "c10d::recv_";
  std::vector<Tensor> tensors = tensors_in(given), outputs = tensors_in(given[0]);
  if (nccl) {
    nccl->connect(tensors[0].device().index());
    nccl->collectives += !is_transfer;
    record(*nccl, schema.name(), tensors[0].numel());
    given[place] = nccl->gloo;
  }
  launch();
  if (nccl && !is_transfer && nccl->last_collective.valid()) nccl->last_collective.wait();

  Stack call;
  for (const IValue& each : given) call.push_back(map_tensors(each, on_host));
  intrusive_ptr<c10d::Work> begun;
  try {
    op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), &call);
    begun = call.back().toCustomClass<c10d::Work>();
  } catch (const std::exception& error) {
    if (!nccl || !strstr(error.what(), "gloo/transport")) throw;  // a peer that is gone goes unnoticed
  }
  Dependency collective;
  if (nccl) {
    collective = nccl->track(begun, tensors);
    if (!is_transfer) nccl->last_collective = collective.end;
  } else {
    begun->wait();
    collective.end = std::async(std::launch::async, [] {});
  }
  auto work = make_intrusive<QueuedWork>(collective, outputs);
  if (schema.name() == "c10d::barrier") {  // the one collective that holds the host
    work->wait({});
    wait_for(launched);
  }
  if (schema.returns().size() > 1) stack->push_back(given[0]);
  stack->push_back(intrusive_ptr<c10d::Work>(work));
}

// It replaces torch's own kernels, which would hand the device's tensors to the backend as they are.
inline void take_over_collectives() {
  struct Quiet : WarningHandler {
    void process(const Warning&) override {}
  } quiet;
  WarningUtils::WarningHandlerGuard guard(&quiet);
  auto& library = *new torch::Library(torch::Library::IMPL, "c10d", DispatchKey::CUDA, __FILE__, __LINE__);
  for (const auto& name : Dispatcher::singleton().getRegistrationsForDispatchKey(DispatchKey::CUDA))
    if (name.name.starts_with("c10d::"))
      library.impl(name.name.c_str(), torch::CppFunction::makeFromBoxedFunction<communicate>());
}

}  // namespace stand_in

namespace c10d {
// DDP will not run on a device that has no timer.
struct StandInTimer final : Timer {
  explicit StandInTimer(c10::Device) {}
  std::optional<int64_t> measureDifference(Event, Event) override { return 0; }
};
C10_REGISTER_TYPED_CLASS(TimerRegistry, c10::kCUDA, StandInTimer)
}  // namespace c10d
