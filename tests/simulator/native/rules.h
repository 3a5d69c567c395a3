// What the device refuses, and which calls make the host wait. The messages are close to CUDA's own.
#pragma once

#include "call.h"
#include "waits.h"

namespace simulator {

// A platform's own limits, each with its reason. Python fills them in.
inline auto& refused_dtypes = *new std::map<c10::ScalarType, std::string>;
inline auto& refused_operators = *new std::map<std::string, std::string>;

inline void check_dtype(const Call& call, const Tensor& tensor) {
  auto refused = refused_dtypes.find(tensor.scalar_type());
  TORCH_CHECK(refused == refused_dtypes.end(), call.name(), " has a tensor of ", refused->second);
}

// A device takes host tensors only as indices, and as scalars that it reads. Fused optimizers take not even those.
inline bool may_be_on_host(const Call& call, const c10::Argument& argument, const Tensor& tensor) {
  if (call.is_indexing() && argument.name() == "indices") {
    return true;
  }
  return tensor.dim() == 0 && !is_written(argument) && !call.name().starts_with("aten::_fused_");
}

inline void check_storage(const Call& call, const c10::Argument& argument, const Tensor& tensor) {
  bool touches_no_values = call.returns_a_view() || call.is_any_of({"aten::set_", "aten::resize_"});
  bool is_freed = tensor.numel() > 0 && tensor.storage().nbytes() == 0;
  TORCH_CHECK(touches_no_values || !is_freed,
              call.name(), ": illegal memory access, since the storage of ", argument.name(), " was freed");
}

// The CPU's kernels of these norms also take half-precision inputs with fp32 weights. CUDA's do not.
inline void check_norm_weights(const Call& call) {
  if (device_type != c10::kCUDA || !call.is_any_of({"aten::native_layer_norm", "aten::native_group_norm"})) {
    return;
  }
  c10::ScalarType expected = call.argument(0).toTensor().scalar_type();
  for (size_t index = 1; index < call.argument_count(); index++) {
    for (const Tensor& weight : tensors_in(call.argument(index))) {
      TORCH_CHECK(weight.scalar_type() == expected,
                  call.name(), ": expected scalar type ", expected, " but found ", weight.scalar_type());
    }
  }
}

// Checks a call against the rules, and returns the device that its results belong on.
inline c10::Device check_call(const Call& call) {
  auto refused = refused_operators.find(call.name());
  TORCH_CHECK(refused == refused_operators.end(), call.name(), " ", refused->second);
  check_norm_weights(call);

  bool crosses_devices = call.name() == "aten::copy_";
  std::optional<c10::Device> device;
  for (size_t index = 0; index < call.argument_count(); index++) {
    const c10::Argument& argument = call.schema.arguments()[index];
    const c10::IValue& value = call.argument(index);
    if (value.isDevice() && value.toDevice().type() == device_type) {
      device = with_index(value.toDevice());
      TORCH_CHECK(device->index() < device_count, "invalid device ordinal in ", *device);
    }
    if (value.isGenerator()) {
      c10::DeviceType found = value.toGenerator().device().type();
      TORCH_CHECK(found == device_type, "Expected a '", device_type, "' device type for generator but found '", found, "'");
    }
    for (const Tensor& tensor : tensors_in(value)) {
      if (!is_on_device(tensor)) {
        TORCH_CHECK(crosses_devices || may_be_on_host(call, argument, tensor),
                    call.name(), ": Expected all tensors to be on the same device, but ", argument.name(), " is on cpu");
        continue;
      }
      TORCH_CHECK(crosses_devices || !device || *device == tensor.device(),
                  call.name(), ": Expected all tensors to be on the same device, but found ", *device, " and ", tensor.device());
      check_storage(call, argument, tensor);
      check_dtype(call, tensor);
      device = tensor.device();
    }
  }
  return device.value_or(current_device());
}

// torch turns `x[mask] = scalar` into masked_fill_, which needs no count of the mask.
inline bool is_masked_fill(const Call& call) {
  if (call.name() != "aten::_index_put_impl_") {
    return false;
  }
  const Tensor& value = call.argument(2).toTensor();
  bool accumulates = call.argument(3).toBool();
  return tensors_in(call.argument(1)).size() == 1 && !is_on_device(value) && value.numel() == 1 && !accumulates;
}

inline void wait_for_indices(const Call& call) {
  for (const Tensor& indices : tensors_in(call.argument(1))) {
    if (!is_on_device(indices)) {
      wait_for_device("host indices");
    } else if (indices.scalar_type() == c10::kBool && !is_masked_fill(call)) {
      wait_for_device("boolean indices");
    }
  }
}

// A copy to the host returns before its values have arrived only if it is non-blocking and into pinned memory.
inline bool is_late_copy(const Call& call) {
  if (call.name() != "aten::copy_") {
    return false;
  }
  const Tensor& target = call.argument(0).toTensor();
  bool is_non_blocking = call.argument(2).toBool();
  return is_non_blocking && target.numel() > 0 && target.is_contiguous() && is_pinned(target.data_ptr());
}

inline void wait_for_copy(const Call& call) {
  const Tensor& target = call.argument(0).toTensor();
  const Tensor& source = call.argument(1).toTensor();
  bool is_non_blocking = call.argument(2).toBool();
  if (!is_on_device(target) && !is_late_copy(call)) {
    wait_for_device("copy to the host");
  } else if (!is_on_device(source) && !is_non_blocking) {
    wait_for_device("blocking copy to the device");
  } else if (!is_on_device(source)) {
    deliver_copies_into(source);
  }
}

// The host waits wherever it needs a value from the device, be it only the size of a result.
inline void wait_if_needed(const Call& call) {
  if (call.name() == "aten::copy_") {
    wait_for_copy(call);
  } else if (call.is_indexing()) {
    wait_for_indices(call);
  } else if (call.is_any_of({"aten::_local_scalar_dense", "aten::equal", "aten::nonzero", "aten::masked_select",
                             "aten::bincount", "aten::_unique2", "aten::repeat_interleave"})) {
    wait_for_device(call.name());
  }
}

}  // namespace simulator
