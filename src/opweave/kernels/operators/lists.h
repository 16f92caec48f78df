// Whole lists of tensors at once, for the stand-ins of `opweave.enable()`. Each declines before it writes anything.
#pragma once

#include <ATen/ops/dot.h>
#include <ATen/ops/scalar_tensor.h>

#include <cmath>

#include "update.h"

namespace opweave {

using Tensors = std::vector<Tensor>;

inline bool is_plain_float(const Tensor& tensor) {
  const bool is_float = tensor.scalar_type() == at::kFloat || tensor.scalar_type() == at::kDouble;
  return is_float && tensor.is_cpu() && tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_neg() &&
         !tensor.is_inference() && !tensor._is_zerotensor() && tensor.is_non_overlapping_and_dense();
}

// A list of state is empty if the rule does not use it. A fused optimizer bumps only the versions of its step counts.
inline bool update_all(Tensors parameters, Tensors gradients, Tensors steps, Tensors first, Tensors second,
                       Tensors third, std::vector<double> settings, int64_t rule, bool is_fused) {
  const size_t count = parameters.size();
  const Tensors* lists[] = {&parameters, &gradients, &first, &second, &third};
  for (const Tensors* list : lists) {
    if (!list->empty() && list->size() != count) return false;
    for (size_t i = 0; i < list->size(); ++i) {
      if (!is_plain_float((*list)[i]) || !walks_alike(parameters[i], (*list)[i])) return false;
    }
  }
  if (gradients.size() != count || (!steps.empty() && steps.size() != count)) return false;
  for (const Tensor& step : steps) {
    if (!is_plain_float(step) || step.dim() != 0) return false;
  }

  Tensor row = at::detail::empty_cpu({static_cast<int64_t>(settings.size())}, at::kDouble);
  std::copy(settings.begin(), settings.end(), row.mutable_data_ptr<double>());
  for (size_t i = 0; i < count; ++i) {
    auto item = [i](const Tensors& list) { return list.empty() ? std::nullopt : std::optional(list[i]); };
    update_parameter(parameters[i], gradients[i], item(steps), item(first), item(second), item(third), row, rule);
    for (const Tensors* list : {&steps, &parameters, &first, &second, &third}) {
      if (!list->empty() && (list == &steps || !is_fused)) (*list)[i].unsafeGetTensorImpl()->bump_version();
    }
  }
  return true;
}

// The 2-norm of them all. It declines where eager's squares may overflow or underflow.
inline std::optional<Tensor> total_norm(Tensors tensors) {
  if (tensors.empty()) return std::nullopt;
  constexpr int64_t kPiece = 1 << 16;  // Longer sums in float32 would lose digits.
  c10::impl::ExcludeDispatchKeyGuard plain(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                           c10::autocast_dispatch_keyset);
  double squares = 0;
  for (const Tensor& tensor : tensors) {
    if (!is_plain_float(tensor) || tensor.scalar_type() != tensors[0].scalar_type()) return std::nullopt;
    for (int64_t start = 0; start < tensor.numel(); start += kPiece) {
      const Tensor piece =
          tensor.as_strided({std::min(kPiece, tensor.numel() - start)}, {1}, tensor.storage_offset() + start);
      squares += at::dot(piece, piece).item<double>();
    }
  }
  if (!(1e-24 < squares && squares < 1e30)) return std::nullopt;
  return at::scalar_tensor(std::sqrt(squares), at::TensorOptions(tensors[0].scalar_type()));
}

}  // namespace opweave
