// Attention with a mask of dropout's draws. What the kernel declines is done by eager's separate operators.
#pragma once

#include <ATen/ops/_safe_softmax_ops.h>
#include <ATen/ops/_softmax_backward_data_ops.h>

#include "attention.h"

namespace opweave {

// `mask` is added to the scores; or if it is boolean, it says which are hidden.
struct DroppingAttention {
  const Tensor &query, &key, &value;
  const MaybeTensor& mask;
  const Tensor kept;
  double scale, chance;
  bool is_safe;

  bool hides() const { return mask && mask->scalar_type() == at::kBool; }
  float factor() const { return 1 / float(chance); }
  Dropout dropout() const { return {values_of<bool>(kept), factor(), is_safe}; }
  Tensor factors() const { return kept.to(at::kFloat).mul_(factor()); }

  AttentionCall call() const {
    const MaybeTensor added = hides() ? new_floats(mask->sizes()).zero_().masked_fill_(*mask, -INFINITY) : mask;
    return AttentionCall(query, key, value, added, false, scale);
  }

  Tensor weights() const {
    Tensor scores = query.matmul(key.mT()).mul_(scale);
    if (mask) hides() ? scores.masked_fill_(*mask, -INFINITY) : scores.add_(*mask);
    return is_safe ? at::_ops::_safe_softmax::call(scores, -1, std::nullopt) : scores.softmax(-1);
  }
};

inline Tensor dropout_attention(const Tensor& query, const Tensor& key, const Tensor& value, const MaybeTensor& mask,
                                const Tensor& kept, double scale, double chance, bool is_safe) {
  const DroppingAttention attention{query, key, value, mask, kept.contiguous(), scale, chance, is_safe};
  if (auto output = attention.call().forward(attention.dropout())) return *output;
  return attention.weights().mul_(attention.factors()).matmul(value);
}

inline std::tuple<Tensor, Tensor, Tensor> dropout_attention_backward(const Tensor& gradient, const Tensor& query,
                                                                     const Tensor& key, const Tensor& value,
                                                                     const MaybeTensor& mask, const Tensor& kept,
                                                                     double scale, double chance, bool is_safe) {
  const DroppingAttention attention{query, key, value, mask, kept.contiguous(), scale, chance, is_safe};
  if (auto results = attention.call().backward(gradient, attention.dropout())) return *results;
  const Tensor weights = attention.weights(), factors = attention.factors();
  Tensor slopes = gradient.matmul(value.mT()).mul_(factors);
  slopes = at::_ops::_softmax_backward_data::call(slopes, weights, -1, at::kFloat).mul_(scale);
  if (attention.hides()) slopes.masked_fill_(*mask, 0);
  return {slopes.matmul(key), slopes.mT().matmul(query), weights.mul(factors).mT().matmul(gradient)};
}

}  // namespace opweave
