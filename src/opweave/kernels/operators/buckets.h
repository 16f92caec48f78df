// Fills a bucket with gradients, and updates its parameters from their means, each in one call.
// A bucket has the gradients one after the other, and then a flag for each: whether any rank had one.
#pragma once

#include <ATen/ScalarOps.h>
#include <ATen/ops/mul.h>

#include "update.h"

namespace opweave {

inline std::vector<int64_t> gradient_strides(const Tensor& parameter) {
  if (parameter.is_non_overlapping_and_dense()) return parameter.strides().vec();
  return at::detail::empty_cpu(parameter.sizes(), at::kByte).strides().vec();
}

// `bounds` has the start and the stop of each parameter's stretch. False, with nothing done, unless every gradient is
// there and laid out as its parameter.
inline bool fill_bucket(const Tensor& bucket, at::TensorList parameters, Sizes bounds, double scale) {
  for (const Tensor& parameter : parameters) {
    const Tensor& gradient = parameter.grad();
    const bool is_plain = gradient.defined() && gradient.layout() == c10::kStrided && !gradient.requires_grad();
    if (!is_plain || !parameter.is_non_overlapping_and_dense() || !walks_alike(parameter, gradient)) return false;
  }
  const Tensor factor = at::native::wrapped_scalar_tensor(scale);
  int64_t filled = 0;
  for (size_t i = 0; i < parameters.size(); ++i) {
    const Tensor& gradient = parameters[i].grad();
    const int64_t start = bounds[2 * i], count = bounds[2 * i + 1] - start;
    Tensor target = bucket.narrow(0, filled, count);
    at::mul_out(target, gradient.as_strided({count}, {1}, gradient.storage_offset() + start), factor);
    filled += count;
  }
  bucket.narrow(0, filled, parameters.size()).fill_(1);
  return true;
}

// For each parameter, `state` has four tensors, and `kinds` the rule and the row of settings; or -1 for no update.
inline void update_from_bucket(const Tensor& bucket, at::TensorList parameters, const c10::List<MaybeTensor>& state,
                               Sizes kinds, const Tensor& settings, bool keeps_gradients) {
  const int64_t count = parameters.size();
  const Tensor flags = bucket.narrow(0, bucket.numel() - count, count).ne(0);
  int64_t offset = bucket.storage_offset();
  for (int64_t i = 0; i < count; offset += parameters[i++].numel()) {
    const Tensor& parameter = parameters[i];
    if (!flags.const_data_ptr<bool>()[i]) continue;
    Tensor gradient = bucket.as_strided(parameter.sizes(), gradient_strides(parameter), offset);
    if (const int64_t rule = kinds[2 * i]; rule >= 0) {
      update_parameter(parameter, gradient, state[4 * i], state[4 * i + 1], state[4 * i + 2], state[4 * i + 3],
                       settings.select(0, kinds[2 * i + 1]), rule);
      parameter.unsafeGetTensorImpl()->bump_version();
    }
    if (keeps_gradients) parameter.mutable_grad() = std::move(gradient);
  }
}

}  // namespace opweave
