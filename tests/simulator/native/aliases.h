// Host tensors over the memory of device tensors, which is how the CPU's kernels compute for the device.
#pragma once

#include "memory.h"

namespace simulator {

inline void copy_layout(const Tensor& target, const Tensor& source) {
  target.unsafeGetTensorImpl()->set_sizes_and_strides(source.sizes(), source.strides(), source.storage_offset());
}

inline Tensor tensor_over(c10::Storage storage, const Tensor& like, c10::DispatchKey key) {
  Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key), like.dtype());
  copy_layout(tensor, like);
  tensor._set_conj(like.is_conj());
  tensor._set_neg(like.is_neg());
  return tensor;
}

// The aliases of one call. Tensors that share a storage on one side share it on the other too.
class Aliases {
 public:
  c10::Storage on_host(const c10::Storage& device_storage) {
    for (const auto& pair : storages_) {
      if (pair.device.is_alias_of(device_storage)) {
        return pair.host;
      }
    }
    auto release = [](void* owner) { delete static_cast<c10::Storage*>(owner); };
    c10::DataPtr memory(device_storage.mutable_data(), new c10::Storage(device_storage), release, c10::kCPU);
    c10::Storage host({}, device_storage.nbytes(), std::move(memory), c10::GetCPUAllocator(), /*resizable=*/true);
    storages_.push_back({device_storage, host});
    return host;
  }

  Tensor on_host(const Tensor& tensor, bool is_written) {
    Tensor host = tensor_over(on_host(tensor.storage()), tensor, c10::DispatchKey::CPU);
    if (is_written) {
      written_.push_back({tensor, host});
    }
    return host;
  }

  // A kernel may have resized a tensor that it writes, or given it another storage. The device's tensor follows.
  void follow_changes(c10::Device device) {
    for (const auto& pair : storages_) {
      if (pair.host.data() != pair.device.data()) {
        pair.device.set_data_ptr_noswap(as_device_memory(pair.host, pair.device.device()));
        pair.device.set_nbytes(pair.host.nbytes());
      }
    }
    for (const auto& pair : written_) {
      c10::Storage storage = on_device(pair.host.storage(), device);
      if (!storage.is_alias_of(pair.device.storage())) {
        pair.device.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
      }
      bool has_same_layout = pair.device.sizes() == pair.host.sizes() && pair.device.strides() == pair.host.strides() &&
                             pair.device.storage_offset() == pair.host.storage_offset();
      if (!has_same_layout) {
        copy_layout(pair.device, pair.host);
      }
    }
  }

  Tensor on_device(const Tensor& result, c10::Device device) {
    for (const auto& pair : written_) {
      if (pair.host.is_same(result)) {
        return pair.device;
      }
    }
    return tensor_over(on_device(result.storage(), device), result, dispatch_key);
  }

 private:
  template <class Kind>
  struct Pair {
    Kind device;
    Kind host;
  };

  std::vector<Pair<c10::Storage>> storages_;
  std::vector<Pair<Tensor>> written_;

  c10::Storage on_device(const c10::Storage& host, c10::Device device) {
    for (const auto& pair : storages_) {
      if (pair.host.is_alias_of(host)) {
        return pair.device;
      }
    }
    c10::Storage storage({}, host.nbytes(), as_device_memory(host, device), &device_allocator, /*resizable=*/true);
    storages_.push_back({storage, host});
    return storage;
  }
};

}  // namespace simulator
