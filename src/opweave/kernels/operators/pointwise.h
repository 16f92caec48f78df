// A chain of element-wise operations as one operator.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "tensors.h"

namespace opweave {

// Boxed, because unboxing would copy the tensors and so hide which are spent.
// The arguments are the sources, the targets written in place, the number of new targets, the code and its constants.
inline void pointwise(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  const auto arguments = torch::jit::last(*stack, 5);
  const auto read = arguments[0].toListRef(), written = arguments[1].toListRef();
  const Sizes sizes = read[0].toTensor().sizes();
  c10::SmallVector<View, 8> sources, targets;
  auto view = [](const Tensor& tensor) { return View{floats(tensor), tensor.strides().data()}; };
  for (const auto& item : read) sources.push_back(view(item.toTensor()));
  for (const auto& item : written) targets.push_back(view(item.toTensor()));
  c10::List<Tensor> results;
  auto unused = read.begin();
  for (int64_t left = arguments[2].toInt(); left > 0; --left) {
    unused = std::find_if(unused, read.end(),
                          [](auto& item) { return is_spent(item.toTensor()) && item.toTensor().is_contiguous(); });
    const Tensor result = unused == read.end() ? new_floats(sizes) : (unused++)->toTensor();
    targets.push_back(view(result));
    results.push_back(result);
  }
  const auto code = arguments[3].toIntVector();
  const auto constants = arguments[4].toDoubleVector();
  evaluate({sizes.data(), sizes.size()}, {sources.data(), sources.size()}, {targets.data(), targets.size()}, code,
           constants);
  torch::jit::drop(*stack, 5);
  stack->emplace_back(std::move(results));
}

}  // namespace opweave
