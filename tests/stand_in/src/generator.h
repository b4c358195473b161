// A card's random generator. Like CUDA's, its state is a seed and an offset, apart from the CPU's generator.
#pragma once
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>

#include "memory.h"

namespace stand_in {

struct CardGenerator final : GeneratorImpl {
  struct {
    uint64_t seed = default_rng_seed_val, offset = 0;
  } state;

  explicit CardGenerator(DeviceIndex index) : GeneratorImpl({kCUDA, index}, DispatchKeySet(DispatchKey::CUDA)) {}

  // What one kernel draws its numbers from. torch seeds its CPU generator with the lower half of a number.
  at::Generator for_next_kernel() {
    state.offset += 4;
    return at::detail::createCPUGenerator((state.seed * 0x9E3779B97F4A7C15 + state.offset * 0xD1B54A32D192ED03) >> 32);
  }

  void set_current_seed(uint64_t seed) override { state = {seed, 0}; }
  uint64_t current_seed() const override { return state.seed; }
  void set_offset(uint64_t offset) override { state.offset = offset; }
  uint64_t get_offset() const override { return state.offset; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(true));
    return state.seed;
  }

  void set_state(const TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof state, "RNG state is wrong size");
    memcpy(&state, bytes.data(), sizeof state);
  }

  intrusive_ptr<TensorImpl> get_state() const override {
    auto bytes = at::detail::empty_cpu({sizeof state}, kByte);
    memcpy(bytes.data_ptr(), &state, sizeof state);
    return bytes.getIntrusivePtr();
  }

  GeneratorImpl* clone_impl() const override {
    auto* copy = new CardGenerator(device_.index());
    copy->state = state;
    return copy;
  }
};

inline const at::Generator& default_generator(DeviceIndex index) {
  static auto& all = *new std::map<DeviceIndex, at::Generator>;
  std::lock_guard held(memory_lock);
  if (!all.contains(index)) all[index] = at::make_generator<CardGenerator>(index);
  return all[index];
}

}  // namespace stand_in
