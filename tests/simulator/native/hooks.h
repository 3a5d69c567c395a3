// What torch asks of a device's runtime: devices, streams, events, generators and pinned memory.
#pragma once

#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "generator.h"
#include "waits.h"

namespace simulator {

// Streams and events have identities, but order nothing: every kernel has finished when its call returns.
struct Guard : c10::impl::DeviceGuardImplInterface {
  using Device = c10::Device;
  using Stream = c10::Stream;

  c10::DeviceType type() const override {
    return device_type;
  }

  c10::DeviceIndex deviceCount() const noexcept override {
    return device_count;
  }

  Device getDevice() const override {
    return current_device();
  }

  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < device_count, "invalid device ordinal ", static_cast<int>(device.index()));
    uncheckedSetDevice(device);
  }

  void uncheckedSetDevice(Device device) const noexcept override {
    current_index = with_index(device).index();
  }

  Device exchangeDevice(Device device) const override {
    Device previous = getDevice();
    setDevice(device);
    return previous;
  }

  Stream getStream(Device device) const override {
    return Stream(Stream::UNSAFE, with_index(device), current_stream);
  }

  Stream getDefaultStream(Device device) const override {
    return Stream(Stream::DEFAULT, with_index(device));
  }

  Stream getNewStream(Device device, int /*priority*/) const override {
    static std::atomic<c10::StreamId> last_id = 0;
    return Stream(Stream::UNSAFE, with_index(device), ++last_id);
  }

  Stream getStreamFromGlobalPool(Device device, bool /*is_high_priority*/) const override {
    return getNewStream(device, 0);
  }

  Stream exchangeStream(Stream stream) const override {
    Stream previous = getStream(stream.device());
    current_stream = stream.id();
    return previous;
  }

  void record(void** event, const Stream&, c10::DeviceIndex, c10::EventFlag) const override {
    static char recorded;
    *event = &recorded;
  }

  void block(void* /*event*/, const Stream&) const override {}

  bool queryEvent(void*) const override {
    return true;
  }

  bool queryStream(const Stream&) const override {
    return true;
  }

  // In milliseconds. Libraries divide by it.
  double elapsedTime(void*, void*, c10::DeviceIndex) const override {
    return 1;
  }

  void synchronizeStream(const Stream&) const override {
    wait_for_device("synchronize");
  }

  void synchronizeEvent(void*) const override {
    wait_for_device("synchronize");
  }

  void synchronizeDevice(c10::DeviceIndex) const override {
    wait_for_device("synchronize");
  }
};

template <class Interface>
struct Hooks : Interface {
  void init() const override {}

  bool isBuilt() const override {
    return true;
  }

  bool isAvailable() const override {
    return device_count > 0;
  }

  bool hasPrimaryContext(c10::DeviceIndex) const override {
    return true;
  }

  c10::DeviceIndex deviceCount() const override {
    return device_count;
  }

  c10::DeviceIndex getCurrentDevice() const override {
    return current_index;
  }

  bool isPinnedPtr(const void* data) const override {
    return is_pinned(data);
  }

  c10::Allocator* getPinnedMemoryAllocator() const override {
    return &pinned_allocator;
  }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override {
    return default_generator(index);
  }

  at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    return at::make_generator<DeviceGenerator>(with_index({device_type, index}));
  }
};

struct CudaHooks : Hooks<at::CUDAHooksInterface> {
  bool hasCUDA() const override {
    return isAvailable();
  }
};

struct NpuHooks : Hooks<at::PrivateUse1HooksInterface> {
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    resize_storage(*storage.unsafeGetStorageImpl(), bytes);
  }
};

}  // namespace simulator
