// Operations on the device. Each runs the CPU's kernel on the same memory.
#pragma once
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "generator.h"
#include "queue.h"

namespace stand_in {
using at::Tensor;
using torch::jit::Stack;

// The same memory as a CPU tensor, which does not keep it alive.
inline Tensor on_host(const Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_cuda()) return tensor;
  Storage memory({}, tensor.storage().nbytes(), DataPtr(tensor.storage().mutable_data(), kCPU));
  auto alias = at::detail::make_tensor<TensorImpl>(std::move(memory), DispatchKeySet(DispatchKey::CPU), tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

inline Tensor empty(IntArrayRef sizes, std::optional<ScalarType> dtype, std::optional<Layout>,
                    std::optional<Device> device, std::optional<bool>, std::optional<MemoryFormat> format) {
  OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(sizes, &device_memory, DispatchKeySet(DispatchKey::CUDA), dtype_or_default(dtype), format);
}

inline Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, std::optional<ScalarType> dtype,
                            std::optional<Layout>, std::optional<Device> device, std::optional<bool>) {
  OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(sizes, strides, &device_memory, DispatchKeySet(DispatchKey::CUDA), dtype_or_default(dtype));
}

inline Tensor on_device(const Tensor& tensor) {
  if (!tensor.defined()) return tensor;
  Tensor dense = tensor.is_non_overlapping_and_dense() ? tensor : tensor.contiguous();
  Tensor copy = empty_strided(dense.sizes(), dense.strides(), dense.scalar_type(), {}, {}, {});
  on_host(copy).copy_(dense);
  return copy;
}

// A copy of a value, in which each tensor has been converted, also within lists.
inline IValue map_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& convert) {
  if (value.isTensor()) return convert(value.toTensor());
  if (!value.isList()) return value;
  impl::GenericList converted(value.toList().elementType());
  for (const IValue& each : value.toListRef()) converted.push_back(map_tensors(each, convert));
  return converted;
}

inline Tensor& copy_(Tensor& to, const Tensor& from, bool non_blocking) {
  if (!to.numel()) return to;
  long number = launch();
  if (to.is_cpu() && non_blocking && PinnedMemory::holds(to.const_data_ptr())) {
    Delivery delivery{number, to.tensor_data(), on_host(from).clone()};
    std::lock_guard held(queue_lock);
    deliveries.push_back(std::move(delivery));
    return to;
  }
  if (from.is_cpu()) deliver(number);  // it may be reading what an earlier copy brought
  on_host(to).copy_(on_host(from));
  if (to.is_cpu() || (from.is_cpu() && !non_blocking)) wait_for(number);
  return to;
}

inline void resize_storage(const Storage& storage, size_t bytes) {
  follow_collectives();
  DeviceGuard guard(storage.device());
  DataPtr fresh = device_memory.allocate(bytes);
  if (size_t kept = std::min(bytes, storage.nbytes())) memcpy(fresh.get(), storage.data(), kept);
  storage.set_data_ptr_noswap(std::move(fresh));
  storage.set_nbytes(bytes);
}

// For views and the like, which touch no values.
inline void change_metadata(const OperatorHandle& op, Stack* stack) {
  DeviceGuard guard(torch::jit::peek(*stack, 0, op.schema().arguments().size()).toTensor().device());
  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
}

// The one device of an operation's arguments. As in CUDA, only scalars and indices may be on the CPU.
inline Device device_of(const OperatorHandle& op, const std::vector<IValue>& arguments) {
  std::optional<Device> found;
  for (size_t i = 0; i < arguments.size(); ++i) {
    bool is_index = op.schema().arguments()[i].name() == "indices" && arguments[i].isList();
    if (arguments[i].isDevice()) found = arguments[i].toDevice();
    map_tensors(arguments[i], [&](const Tensor& tensor) {
      if (!tensor.defined() || (tensor.is_cpu() && (is_index || !tensor.dim()))) return tensor;
      TORCH_CHECK(!found || found == tensor.device(), "Expected all tensors to be on the same device, but ",
                  op.schema().name(), " found ", *found, " and ", tensor.device(), ".");
      found = tensor.device();
      return tensor;
    });
  }
  return found.value_or(Device(kCUDA, current_device));
}

// Whether the host must see values to know the result or its shape. For indexing, only a mask makes it so.
inline bool needs_values(const OperatorHandle& op, const std::vector<IValue>& arguments) {
  if (op.schema().name() != "aten::index")
    return op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape);
  return std::ranges::any_of(arguments[1].toListRef(), [](const IValue& index) {
    return index.isTensor() && index.toTensor().defined() && index.toTensor().scalar_type() == kBool;
  });
}

// Gives a random operation the numbers of its own generator, or else of the card's.
inline void run_random(const OperatorHandle& op, Stack* stack) {
  auto next = [](const at::Generator& generator) {
    TORCH_CHECK(generator.device().is_cuda(), "Expected a 'cuda' device type for generator but found 'cpu'");
    return generator.get<CardGenerator>()->for_next_kernel();
  };
  if (auto place = op.schema().argumentIndexWithName("generator")) {
    IValue& given = torch::jit::peek(*stack, *place, op.schema().arguments().size());
    given = next(given.isNone() ? default_generator(current_device) : given.toGenerator());
    return op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  }
  at::Generator cpu = at::detail::getDefaultCPUGenerator();  // such as dropout, which takes no generator
  Tensor before = cpu.get_state();
  cpu.set_state(next(default_generator(current_device)).get_state());
  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  cpu.set_state(before);
}

inline void run_kernel(const OperatorHandle& op, Stack* stack) {
  const auto& schema = op.schema();
  std::vector<IValue> given = torch::jit::last(*stack, schema.arguments().size()).vec();
  torch::jit::drop(*stack, given.size());
  DeviceGuard guard(device_of(op, given));
  long number = launch();

  std::vector<std::pair<Tensor, Tensor>> unsized;  // empty out= tensors, and what the kernel fills for them
  for (size_t i = 0; i < given.size(); ++i) {
    if (schema.arguments()[i].is_out() && given[i].isTensor() && !given[i].toTensor().numel()) {
      const Tensor& out = given[i].toTensor();
      stack->push_back(unsized.emplace_back(out, at::detail::empty_cpu(out.sizes(), out.scalar_type())).second);
    } else {
      stack->push_back(given[i].isDevice() ? IValue(Device(kCPU)) : map_tensors(given[i], on_host));
    }
  }
  try {
    if (op.hasTag(at::Tag::nondeterministic_seeded)) run_random(op, stack);
    else op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  } catch (const IndexError&) {
    has_asserted = true;  // a kernel cannot raise, so an index out of range ends the context
    check_context();
  }
  for (auto& [out, filled] : unsized) on_host(out.resize_(filled.sizes())).copy_(filled);

  for (size_t i = 0; i < schema.returns().size(); ++i) {
    IValue& result = torch::jit::peek(*stack, i, schema.returns().size());
    if (const AliasInfo* alias = schema.returns()[i].alias_info()) {
      auto is_same = [&](const Argument& each) { return each.alias_info() && *each.alias_info() == *alias; };
      result = given.at(std::ranges::find_if(schema.arguments(), is_same) - schema.arguments().begin());
    } else {
      result = map_tensors(result, on_device);
    }
  }
  if (needs_values(op, given)) wait_for(number);
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("copy_", copy_);
  library.impl("record_stream", [](Tensor&, Stream) {});
  for (auto name : {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "resize_",
                    "is_set_to", "set_.source_Storage", "set_.source_Storage_storage_offset", "set_.source_Tensor"})
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<change_metadata>());
  for (const auto& name : Dispatcher::singleton().getRegistrationsForDispatchKey(DispatchKey::CPU))
    if (name.name.starts_with("aten::") && !Dispatcher::singleton().findOp(name)->hasKernelForDispatchKey(DispatchKey::CUDA))
      library.impl(toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<run_kernel>());
}

}  // namespace stand_in
