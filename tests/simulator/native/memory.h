// Device memory and pinned memory. Both lie on the host, and both are counted.
#pragma once

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <bit>
#include <map>

#include "device.h"

namespace simulator {

// Bytes of 0xFF read as NaN in every floating type and as -1 in signed integers, so unset memory shows in a result.
inline void poison(void* data, size_t bytes) {
  if (bytes > 0) {
    std::memset(data, 0xFF, bytes);
  }
}

struct Usage {
  int64_t current = 0;
  int64_t peak = 0;

  void add(int64_t bytes) {
    std::lock_guard lock(tables);
    current += bytes;
    peak = std::max(peak, current);
  }
};

inline Usage device_usage;
inline Usage pinned_usage;

// Keeps the host memory behind a device storage alive, and counts it meanwhile.
class Allocation {
 public:
  explicit Allocation(c10::Storage host) : host_(std::move(host)), bytes_(host_.nbytes()) {
    device_usage.add(bytes_);
  }

  ~Allocation() {
    device_usage.add(-bytes_);
  }

 private:
  c10::Storage host_;
  int64_t bytes_;
};

inline c10::DataPtr as_device_memory(const c10::Storage& host, c10::Device device) {
  auto release = [](void* allocation) { delete static_cast<Allocation*>(allocation); };
  return {host.mutable_data(), new Allocation(host), release, device};
}

struct DeviceAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    c10::Storage host(c10::Storage::use_byte_size_t(), bytes, c10::GetCPUAllocator());
    poison(host.mutable_data(), bytes);
    return as_device_memory(host, current_device());
  }

  void copy_data(void* target, const void* source, size_t bytes) const override {
    std::memcpy(target, source, bytes);
  }
};

inline DeviceAllocator& device_allocator = *new DeviceAllocator;

// The size of each pinned block, by its address.
inline auto& pinned_blocks = *new std::map<const char*, size_t>;

// Like torch's own pinned allocator, this one charges each block as the next power of two.
struct PinnedAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    if (bytes == 0) {
      return {nullptr, c10::Device(c10::kCPU)};
    }
    auto* data = static_cast<char*>(c10::alloc_cpu(bytes));
    poison(data, bytes);
    std::lock_guard lock(tables);
    pinned_blocks[data] = bytes;
    pinned_usage.add(std::bit_ceil(bytes));
    return {data, data, release, c10::Device(c10::kCPU)};
  }

  static void release(void* data) {
    std::lock_guard lock(tables);
    size_t bytes = pinned_blocks.extract(static_cast<char*>(data)).mapped();
    pinned_usage.add(-static_cast<int64_t>(std::bit_ceil(bytes)));
    c10::free_cpu(data);
  }

  void copy_data(void* target, const void* source, size_t bytes) const override {
    std::memcpy(target, source, bytes);
  }
};

inline PinnedAllocator& pinned_allocator = *new PinnedAllocator;

inline bool is_pinned(const void* data) {
  auto* address = static_cast<const char*>(data);
  std::lock_guard lock(tables);
  auto after = pinned_blocks.upper_bound(address);
  if (after == pinned_blocks.begin()) {
    return false;
  }
  auto [start, bytes] = *std::prev(after);
  return address < start + bytes;
}

inline void resize_storage(c10::StorageImpl& storage, size_t bytes) {
  c10::DataPtr memory = device_allocator.allocate(bytes);
  memory.unsafe_set_device(storage.device());
  size_t kept = std::min(bytes, storage.nbytes());
  if (kept > 0) {
    std::memcpy(memory.get(), storage.data(), kept);
  }
  storage.set_data_ptr_noswap(std::move(memory));
  storage.set_nbytes(bytes);
}

}  // namespace simulator
