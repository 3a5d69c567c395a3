// The one kernel behind all of the device's operators: it checks the rules, and lets the CPU's kernel compute.
#pragma once

#include <ATen/native/transformers/attention.h>
#include <torch/library.h>

#include "aliases.h"
#include "generator.h"
#include "rules.h"

namespace simulator {

// Returns whether the operator takes a generator.
inline bool move_arguments_to_host(const Call& call, c10::Device device, Aliases& aliases) {
  bool takes_generator = false;
  for (size_t index = 0; index < call.argument_count(); index++) {
    const c10::Argument& argument = call.schema.arguments()[index];
    c10::IValue& value = call.argument(index);
    if (argument.name() == "generator") {
      value = engine_of(value.isNone() ? default_generator(device.index()) : value.toGenerator());
      takes_generator = true;
    } else if (value.isDevice()) {
      value = c10::Device(c10::kCPU);
    } else if (value.isStorage()) {
      TORCH_CHECK(value.toStorage().device() == device, call.name(), ": the storage is on another device");
      value = aliases.on_host(value.toStorage());
    } else {
      replace_tensors(value, [&](const Tensor& tensor) {
        return is_on_device(tensor) ? aliases.on_host(tensor, is_written(argument)) : tensor;
      });
    }
  }
  return takes_generator;
}

inline void move_results_to_device(const Call& call, c10::Device device, Aliases& aliases) {
  for (size_t index = call.start; index < call.stack.size(); index++) {
    replace_tensors(call.stack[index], [&](const Tensor& result) {
      check_dtype(call, result);
      if (call.name().starts_with("aten::empty")) {
        poison(result.storage().mutable_data(), result.storage().nbytes());
      }
      return aliases.on_device(result, device);
    });
  }
}

inline void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  Call call{op.schema(), *stack};
  c10::Device device = check_call(call);
  wait_if_needed(call);
  bool is_late = is_late_copy(call);
  bool returns_host_tensor = call.name() == "aten::copy_" && !is_on_device(call.argument(0).toTensor());

  // Autograd, autocast and Python's dispatch modes have seen the device's call, and must not see the host's.
  c10::impl::ExcludeDispatchKeyGuard below(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                           c10::autocast_dispatch_keyset | c10::python_ks);
  Aliases aliases;
  bool takes_generator = move_arguments_to_host(call, device, aliases);
  {
    std::optional<DrawingOnDevice> drawing;
    if (!takes_generator && op.hasTag(at::Tag::nondeterministic_seeded)) {
      drawing.emplace(device);
    }
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  }
  aliases.follow_changes(device);

  if (is_late) {
    hold_back(stack->back().toTensor());
  }
  if (!returns_host_tensor) {
    move_results_to_device(call, device, aliases);
  }
}

inline void do_nothing(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  stack->resize(stack->size() - op.schema().arguments().size());
}

// Operators that are written in terms of others stay as they are, and so take their device's branches.
inline bool needs_a_kernel(const c10::OperatorHandle& op) {
  const std::string& name = op.schema().name();
  // These have no kernel by device, but choose one inside.
  if (name == "aten::copy_" || name == "aten::convolution" || name == "aten::convolution_backward") {
    return true;
  }
  return name.starts_with("aten::") && op.hasKernelForDispatchKey(c10::DispatchKey::CPU) &&
         !op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd);
}

struct IgnoreWarnings : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

template <c10::DispatchKey composite>
void run_composite(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.callBoxedForDispatchKey(composite, *stack);
}

// A CUDA build of torch has real kernels for some composite operators. They go back to what a CPU build runs.
inline void replace_real_kernel(const c10::OperatorHandle& op, torch::Library& aten) {
  constexpr auto implicit = c10::DispatchKey::CompositeImplicitAutograd;
  constexpr auto explicit_ = c10::DispatchKey::CompositeExplicitAutograd;
  static auto* autograd = new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::AutogradCUDA, __FILE__, 0);
  std::string name = c10::toString(op.operator_name());
  if (op.hasKernelForDispatchKey(implicit)) {
    aten.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<&run_composite<implicit>>());
    autograd->impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<&run_composite<implicit>>());
  } else if (op.hasKernelForDispatchKey(explicit_)) {
    aten.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<&run_composite<explicit_>>());
  }
}

inline void register_kernels() {
  c10::WarningUtils::WarningHandlerGuard quietly(new IgnoreWarnings);  // torch warns of each kernel that is replaced.
  auto& dispatcher = c10::Dispatcher::singleton();
  auto* aten = new torch::Library(torch::Library::IMPL, "aten", dispatch_key, __FILE__, __LINE__);
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
    if (op && needs_a_kernel(*op)) {
      aten->impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
    } else if (op && name.name.starts_with("aten::") && op->hasKernelForDispatchKey(dispatch_key)) {
      replace_real_kernel(*op, *aten);
    }
  }
  aten->impl("record_stream", torch::CppFunction::makeFromBoxedFunction<&do_nothing>());
  // A CUDA build's choice of an attention kernel would ask the real driver about the card.
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(nullptr);

  // For the collectives, which gloo carries out on host tensors.
  auto* own = new torch::Library(torch::Library::DEF, "simulator", std::nullopt, __FILE__, __LINE__);
  own->def("host_alias(Tensor tensor) -> Tensor");
  own->impl("host_alias", dispatch_key, [](const Tensor& tensor) { return Aliases().on_host(tensor, false); });
}

}  // namespace simulator
