// One operator for float32, float64 and bfloat16. The last is computed in float32 and rounded once, as PyTorch's is.
#pragma once

#include "tensors.h"

namespace opweave {

inline Tensor converted(const Tensor& tensor, at::ScalarType from, at::ScalarType to) {
  return tensor.defined() && tensor.scalar_type() == from ? tensor.to(to) : tensor;
}

inline Tensor widened(const Tensor& tensor) { return converted(tensor, at::kBFloat16, at::kFloat); }
inline MaybeTensor widened(const MaybeTensor& tensor) { return tensor ? widened(*tensor) : tensor; }

template <typename Setting>
const Setting& widened(const Setting& setting) {
  return setting;
}

inline Tensor narrowed(const Tensor& tensor) { return converted(tensor, at::kFloat, at::kBFloat16); }

inline std::tuple<Tensor, Tensor, Tensor> narrowed(const std::tuple<Tensor, Tensor, Tensor>& gradients) {
  const auto& [first, second, third] = gradients;
  return {narrowed(first), narrowed(second), narrowed(third)};
}

// Attention's log sums are float32 for bfloat16 too.
inline std::tuple<Tensor, Tensor> narrowed(const std::tuple<Tensor, Tensor>& attended) {
  return {narrowed(std::get<0>(attended)), std::get<1>(attended)};
}

// Its `call` goes by the type of the first argument. A kernel that has no form for float64 refuses that.
template <auto ForFloat32, auto ForFloat64 = ForFloat32>
struct ByPrecision;

template <typename Result, typename... Rest, Result (*ForFloat32)(const Tensor&, Rest...), auto ForFloat64>
struct ByPrecision<ForFloat32, ForFloat64> {
  static Result call(const Tensor& first, Rest... rest) {
    if (first.scalar_type() == at::kBFloat16) return narrowed(ForFloat32(widened(first), widened(rest)...));
    return (first.scalar_type() == at::kDouble ? ForFloat64 : ForFloat32)(first, rest...);
  }
};

}  // namespace opweave
