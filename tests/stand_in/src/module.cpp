// What torch and Python see of the stand-in. The headers are compiled as one unit, so that torch's are read once.
#include <ATen/detail/CUDAHooksInterface.h>
#include <pybind11/chrono.h>
#include <torch/csrc/profiler/stubs/base.h>
#include <torch/csrc/utils/pybind.h>

#include "nccl.h"

namespace at {
struct CUDAHooks final : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return hasCUDA(); }
  bool hasCUDA() const override { return deviceCount() > 0; }
  bool hasPrimaryContext(DeviceIndex index) const override { return stand_in::contexts[index].card >= 0; }
  DeviceIndex deviceCount() const override { return cards::visible().size(); }
  int getNumGPUs() const override { return deviceCount(); }
  DeviceIndex getCurrentDevice() const override { return stand_in::current_device; }
  Allocator* getCUDADeviceAllocator() const override { return &stand_in::device_memory; }
  Allocator* getPinnedMemoryAllocator() const override { return &stand_in::pinned_memory; }
  bool isPinnedPtr(const void* data) const override { return stand_in::PinnedMemory::holds(data); }
  const Generator& getDefaultGenerator(DeviceIndex index) const override {
    return stand_in::default_generator(index < 0 ? getCurrentDevice() : index);
  }
  Generator getNewGenerator(DeviceIndex index) const override { return make_generator<stand_in::CardGenerator>(index); }
};
REGISTER_CUDA_HOOKS(CUDAHooks)
}  // namespace at

namespace torch::profiler::impl {
// There is no CUPTI, so torch's profiler sees the host's side only. These let it run without complaint.
struct NoKernelTimes final : ProfilerStubs {
  void record(c10::DeviceIndex*, ProfilerVoidEventStub*, int64_t*) const override {}
  float elapsed(const ProfilerVoidEventStub*, const ProfilerVoidEventStub*) const override { return 0; }
  void mark(const char*) const override {}
  void rangePush(const char*) const override {}
  void rangePop() const override {}
  void onEachDevice(std::function<void(int)>) const override {}
  void synchronize() const override {}
};
}  // namespace torch::profiler::impl

using namespace stand_in;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

static void add_nccl(py::module_ distributed, py::object connect) {
  connect_gloo = [connect](intrusive_ptr<c10d::Store> store, int rank, int size) {
    py::gil_scoped_acquire held;
    return connect(store, rank, size).cast<intrusive_ptr<ProcessGroup>>();
  };
  using Settings = Communicator::Settings;
  py::object backend = distributed.attr("Backend");
  py::class_<Communicator, intrusive_ptr<Communicator>> nccl(distributed, "ProcessGroupNCCL", backend);
  nccl.def(py::init<intrusive_ptr<c10d::Store>, int, int, intrusive_ptr<Settings>>())
      .def_readonly("options", &Communicator::settings);
  py::class_<Settings, intrusive_ptr<Settings>>(nccl, "Options", backend.attr("Options"))
      .def(py::init<>())
      .def_readwrite("is_high_priority_stream", &Settings::is_high_priority_stream)
      .def_readwrite("split_from", &Settings::split_from);
  take_over_collectives();
}

PYBIND11_MODULE(stand_in_device, module) {
  registerCUDAMethods(new torch::profiler::impl::NoKernelTimes);
  module.attr("NAME") = cards::NAME;
  module.attr("BYTES") = cards::BYTES;
  module.def("visible_uuids", [] { return c10::fmap(cards::visible(), cards::uuid); });
  module.def("current_device", [] { return static_cast<int>(current_device); });
  module.def("exchange_device", [](int index) { return index < 0 ? -1 : std::exchange(current_device, index); });
  module.def("open_context", [](int index) { context(index); });
  module.def("has_context", [](int index) { return contexts[index].card >= 0; });
  module.def("default_generator", [](int index) { return default_generator(index); });
  module.def("set_quota", [](double share, int index) { contexts[index].quota = share * cards::BYTES; });
  module.def("resize_storage", resize_storage, WithoutGil());
  module.def("synchronize", [] { wait_for(launched); }, WithoutGil());
  module.def("host_waits", [] { return host_waits.load(); });
  module.def("sync_debug_mode", [] { return sync_debug_mode.load(); });
  module.def("set_sync_debug_mode", [](int mode) { sync_debug_mode = mode; });
  module.def("records", [] {
    std::lock_guard held(queue_lock);
    return records;
  });
  module.def("add_nccl", add_nccl);
}
