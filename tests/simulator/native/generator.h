// The device's random generators. Each has a state of its own, and draws other numbers than the host's for one seed.
#pragma once

#include <ATen/CPUGeneratorImpl.h>

#include <map>

#include "device.h"

namespace simulator {

class DeviceGenerator : public c10::GeneratorImpl {
 public:
  explicit DeviceGenerator(c10::Device device)
      : GeneratorImpl(device, c10::DispatchKeySet(dispatch_key)), engine(at::detail::createCPUGenerator()) {
    set_current_seed(c10::default_rng_seed_val);
  }

  // What the CPU's kernels draw from.
  at::Generator engine;

  void set_current_seed(uint64_t seed) override {
    engine.set_current_seed(seed ^ kScramble);
  }

  uint64_t current_seed() const override {
    return engine.current_seed() ^ kScramble;
  }

  uint64_t seed() override {
    engine.seed();
    return current_seed();
  }

  void set_state(const c10::TensorImpl& state) override {
    engine.unsafeGetGeneratorImpl()->set_state(state);
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    return engine.unsafeGetGeneratorImpl()->get_state();
  }

  void set_offset(uint64_t) override {
    TORCH_CHECK(false, "the simulated generator has no offset");
  }

  uint64_t get_offset() const override {
    TORCH_CHECK(false, "the simulated generator has no offset");
  }

 private:
  static constexpr uint64_t kScramble = 0x5EED5EED;

  GeneratorImpl* clone_impl() const override {
    auto* copy = new DeviceGenerator(device());
    copy->engine = engine.clone();
    return copy;
  }
};

// By device index. Python makes them, so that `default_generators` there holds the same objects.
inline auto& default_generators = *new std::map<c10::DeviceIndex, at::Generator>;

inline const at::Generator& default_generator(c10::DeviceIndex index) {
  return default_generators.at(index < 0 ? current_index : index);
}

inline at::Generator engine_of(const at::Generator& generator) {
  return generator.get<DeviceGenerator>()->engine;
}

// For kernels that take no generator, such as dropout's: while it lives, the host's generator has the device's state.
class DrawingOnDevice {
 public:
  explicit DrawingOnDevice(c10::Device device) : engine_(engine_of(default_generator(device.index()))) {
    exchange_states();
  }

  ~DrawingOnDevice() {
    exchange_states();
  }

 private:
  at::Generator engine_;

  void exchange_states() {
    at::Generator host = at::detail::getDefaultCPUGenerator();
    Tensor host_state = host.get_state();
    host.set_state(engine_.get_state());
    engine_.set_state(host_state);
  }
};

}  // namespace simulator
