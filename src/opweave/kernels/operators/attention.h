// Scaled dot-product attention, with the arguments and the layouts of PyTorch's kernel for CPUs.
#pragma once

#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward_ops.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_ops.h>

#include <cmath>

#include "../parallel.h"
#include "tensors.h"

namespace opweave {

// Of a tensor of [sample][head][row][column]. It keeps that alive.
struct HeldHeads : Heads {
  explicit HeldHeads(const Tensor& heads) : Heads{}, tensor(heads.defined() ? packable(heads) : heads) {
    if (tensor.defined()) static_cast<Heads&>(*this) = {matrix_of(tensor), tensor.stride(0), tensor.stride(1)};
  }

  Tensor tensor;
};

// With heads inside rows, so that joining the heads needs no copy.
inline Tensor result_heads(size_t result, Sizes sizes) {
  const Tensor* offered = Destinations::of(result, sizes);
  if (offered && offered->stride(3) == 1) return *offered;
  return new_floats({sizes[0], sizes[2], sizes[1], sizes[3]}).transpose(1, 2);
}

// Eager's products leave the keys' gradient transposed, and the executor's own copy of it would be slow.
inline Tensor transposed_if_wanted(size_t result, const HeldHeads& heads) {
  const Tensor* offered = Destinations::of(result, heads.tensor.sizes());
  if (!offered || offered->stride(3) == 1 || offered->stride(2) != 1) return heads.tensor;
  const HeldHeads target(*offered);
  const int64_t count = offered->size(1);
  in_parallel(offered->size(0) * count, heads.first.rows * heads.first.columns, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      copy_transposed(heads.at(i / count, i % count), target.at(i / count, i % count).transposed());
    }
  });
  return *offered;
}

// Its one column may have any stride, so it is never copied.
inline Heads column_of(const Tensor& log_sums) {
  return {{floats(log_sums), log_sums.size(2), 1, log_sums.stride(2), 1}, log_sums.stride(0), log_sums.stride(1)};
}

class AttentionCall {
 public:
  AttentionCall(const Tensor& query, const Tensor& key, const Tensor& value, const MaybeTensor& mask, bool is_causal,
                std::optional<double> scale)
      : query_(query), key_(key), value_(value), mask_(by_score(mask)) {
    const float factor = scale.value_or(1 / std::sqrt(double(query.size(3))));
    attention_ = {query.size(0), query.size(1), query.size(1) / key.size(1), query_, key_, value_, mask_,
                  factor,        is_causal};
  }

  std::optional<std::tuple<Tensor, Tensor>> forward() const {
    const int64_t batch = attention_.batch, heads = attention_.heads, rows = query_.first.rows;
    const HeldHeads output(result_heads(0, {batch, heads, rows, value_.first.columns}));
    const Tensor log_sums = new_floats({batch, rows, heads}).transpose(1, 2);
    if (!attend(attention_, output, column_of(log_sums))) return {};
    return {{output.tensor, log_sums}};
  }

  std::optional<std::tuple<Tensor, Tensor, Tensor>> backward(const Tensor& gradient, const Tensor& output,
                                                             const Tensor& log_sums) const {
    const HeldHeads of_query(result_heads(0, query_.tensor.sizes())), of_key(result_heads(1, key_.tensor.sizes()));
    const HeldHeads of_value(result_heads(2, value_.tensor.sizes()));
    if (!attend_backward(attention_, HeldHeads(gradient), HeldHeads(output), column_of(log_sums), of_query, of_key,
                         of_value)) {
      return {};
    }
    return {{of_query.tensor, of_key.tensor, of_value.tensor}};
  }

  std::optional<Tensor> forward(const Dropout& dropout) const {
    const HeldHeads output(
        result_heads(0, {attention_.batch, attention_.heads, query_.first.rows, value_.first.columns}));
    return attend(attention_, dropout, output) ? std::optional(output.tensor) : std::nullopt;
  }

  std::optional<std::tuple<Tensor, Tensor, Tensor>> backward(const Tensor& gradient, const Dropout& dropout) const {
    const HeldHeads of_query(result_heads(0, query_.tensor.sizes())), of_key(result_heads(1, key_.tensor.sizes()));
    const HeldHeads of_value(result_heads(2, value_.tensor.sizes()));
    if (!attend_backward(attention_, dropout, HeldHeads(gradient), of_query, of_key, of_value)) return {};
    return {{of_query.tensor, transposed_if_wanted(1, of_key), of_value.tensor}};
  }

 private:
  Tensor by_score(const MaybeTensor& values) const {
    if (!values || !values->defined()) return {};
    return values->expand({query_.tensor.size(0), query_.tensor.size(1), query_.first.rows, key_.first.rows});
  }

  HeldHeads query_, key_, value_, mask_;
  Attention attention_;
};

// Both are offered only without dropout.
inline std::tuple<Tensor, Tensor> attention(const Tensor& query, const Tensor& key, const Tensor& value, double dropout,
                                            bool is_causal, const MaybeTensor& mask, std::optional<double> scale) {
  if (auto results = AttentionCall(query, key, value, mask, is_causal, scale).forward()) return *results;
  return at::_ops::_scaled_dot_product_flash_attention_for_cpu::call(query, key, value, dropout, is_causal, mask,
                                                                     scale);
}

inline std::tuple<Tensor, Tensor, Tensor> attention_backward(const Tensor& gradient, const Tensor& query,
                                                             const Tensor& key, const Tensor& value,
                                                             const Tensor& output, const Tensor& log_sums,
                                                             double dropout, bool is_causal, const MaybeTensor& mask,
                                                             std::optional<double> scale) {
  if (auto results = AttentionCall(query, key, value, mask, is_causal, scale).backward(gradient, output, log_sums))
    return *results;
  return at::_ops::_scaled_dot_product_flash_attention_for_cpu_backward::call(
      gradient, query, key, value, output, log_sums, dropout, is_causal, mask, scale);
}

}  // namespace opweave
