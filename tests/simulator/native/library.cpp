// The simulator's entry points, which simulated_device/native.py calls through ctypes.
#include "hooks.h"
#include "kernel.h"

using namespace simulator;

extern "C" {

// Before torch is imported, since torch looks for CUDA's hooks only once.
void become_cuda() {
  device_type = c10::kCUDA;
  dispatch_key = c10::DispatchKey::CUDA;
  // A CUDA build of torch has hooks of its own, over which these take priority.
  auto make_hooks = [](at::CUDAHooksArgs) { return std::make_unique<CudaHooks>(); };
  at::CUDAHooksRegistry()->Register("CUDAHooks", make_hooks, c10::REGISTRY_PREFERRED);
}

void become_npu() {
  device_type = c10::kPrivateUse1;
  dispatch_key = c10::DispatchKey::PrivateUse1;
  at::RegisterPrivateUse1HooksInterface(new NpuHooks);
}

// After torch is imported, when all of its operators are known.
void install() {
  c10::SetAllocator(device_type, &device_allocator);
  c10::impl::DeviceGuardImplRegistrar(device_type, new Guard);
  register_kernels();
}

void refuse_dtype(const char* name, const char* reason) {
  refused_dtypes[c10::getStringToDtypeMap().at(name)] = reason;
}

void refuse_operator(const char* name, const char* reason) {
  refused_operators[name] = reason;
}

void set_device_count(int count) {
  device_count = count;
}

int get_device() {
  return current_index;
}

void set_device(int index) {
  current_index = index;
}

void make_default_generator(c10::GeneratorImpl* generator) {
  auto shared = c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(generator);
  default_generators[generator->device().index()] = at::Generator(shared);
}

void resize_device_storage(c10::StorageImpl* storage, size_t bytes) {
  resize_storage(*storage, bytes);
}

void synchronize() {
  wait_for_device("synchronize");
}

// One line per cause: the cause, a tab and a count. The counts then begin again.
const char* take_waits() {
  static std::string lines;
  std::lock_guard lock(tables);
  lines.clear();
  for (const auto& [cause, count] : waits_by_cause) {
    lines += cause + "\t" + std::to_string(count) + "\n";
  }
  waits_by_cause.clear();
  return lines.c_str();
}

Usage* device_memory() {
  return &device_usage;
}

Usage* pinned_memory() {
  return &pinned_usage;
}
}
