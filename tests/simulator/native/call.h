// One call of an operator, as the dispatcher hands it over.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>
#include <string_view>

#include "device.h"

namespace simulator {

// The tensors in an argument or a result, which may be one tensor, a list of them, or neither.
inline std::vector<Tensor> tensors_in(const c10::IValue& value) {
  std::vector<Tensor> tensors;
  if (value.isTensor() && value.toTensor().defined()) {
    tensors.push_back(value.toTensor());
  } else if (value.isList()) {
    for (const c10::IValue& element : value.toListRef()) {
      if (element.isTensor() && element.toTensor().defined()) {
        tensors.push_back(element.toTensor());
      }
    }
  }
  return tensors;
}

// Puts `replace(tensor)` in the place of each tensor of `value`. The caller's own list stays as it is.
template <class Replace>
void replace_tensors(c10::IValue& value, Replace replace) {
  if (value.isTensor() && value.toTensor().defined()) {
    value = replace(value.toTensor());
  } else if (value.isList() && !tensors_in(value).empty()) {
    auto list = value.toList().copy();
    for (size_t index = 0; index < list.size(); index++) {
      c10::IValue element = list.get(index);
      replace_tensors(element, replace);
      list.set(index, element);
    }
    value = list;
  }
}

inline bool is_written(const c10::Argument& argument) {
  return argument.alias_info() && argument.alias_info()->isWrite();
}

struct Call {
  const c10::FunctionSchema& schema;
  torch::jit::Stack& stack;
  // Where the arguments begin on the stack, and afterwards the results.
  size_t start = stack.size() - schema.arguments().size();

  const std::string& name() const {
    return schema.name();
  }

  bool is_any_of(std::initializer_list<std::string_view> names) const {
    return std::ranges::find(names, name()) != names.end();
  }

  bool is_indexing() const {
    return is_any_of({"aten::index", "aten::_index_put_impl_"});
  }

  bool returns_a_view() const {
    return !schema.returns().empty() && schema.returns()[0].alias_info() && !schema.is_mutable();
  }

  size_t argument_count() const {
    return schema.arguments().size();
  }

  c10::IValue& argument(size_t index) const {
    return stack[start + index];
  }
};

}  // namespace simulator
