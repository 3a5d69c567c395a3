// The simulated device's identity: its type, and each thread's current device and stream.
#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>
#include <mutex>

namespace simulator {

using at::Tensor;

// Chosen once, before torch is imported: CUDA, or PrivateUse1 for an NPU.
inline c10::DeviceType device_type;
inline c10::DispatchKey dispatch_key;
inline std::atomic<c10::DeviceIndex> device_count = 0;

// As in CUDA's runtime, a new thread begins on device 0 and on the default stream.
inline thread_local c10::DeviceIndex current_index = 0;
inline thread_local c10::StreamId current_stream = 0;

// Guards all of the simulator's tables. It is recursive, since freeing a tensor takes it too.
inline std::recursive_mutex& tables = *new std::recursive_mutex;

inline c10::Device current_device() {
  return {device_type, current_index};
}

// "cuda" without an index means the current device.
inline c10::Device with_index(c10::Device device) {
  return device.has_index() ? device : current_device();
}

inline bool is_on_device(const Tensor& tensor) {
  return tensor.defined() && tensor.key_set().has(dispatch_key);
}

}  // namespace simulator
