// Gather, scale and scatter as one operator.
#pragma once

#include "tensors.h"

namespace opweave {

// Which of PyTorch's operators took the indices, as rewrites/edges.py numbers them. They treat bad ones differently.
enum Indexing { kByRow, kByElement, kBySubscript };

inline Indices indices_of(const MaybeTensor& indices) {
  return indices ? Indices{indices->const_data_ptr<int64_t>(), indices->stride(0)} : Indices{};
}

inline Tensor with_adjacent_columns(const Tensor& matrix) {
  return matrix.stride(1) == 1 ? matrix : matrix.contiguous();
}

inline Tensor gathered(const Tensor& rows, const Tensor& indices, int64_t indexing) {
  if (indexing == kByRow) return rows.index_select(0, indices);
  if (indexing == kByElement) return rows.gather(0, indices.unsqueeze(1).expand({-1, rows.size(1)}));
  return rows.index(c10::List<MaybeTensor>({indices}));
}

inline Tensor scattered(const Tensor& sums, const Tensor& indices, const Tensor& messages, int64_t indexing) {
  if (indexing == kByRow) return sums.index_add(0, indices, messages);
  if (indexing == kByElement) return sums.scatter_add(0, indices.unsqueeze(1).expand(messages.sizes()), messages);
  return sums.index_put(c10::List<MaybeTensor>({indices}), messages, true);
}

inline Tensor sum_over_edges(const Tensor& rows, const MaybeTensor& sources, const MaybeTensor& weights,
                             const Tensor& targets, const MaybeTensor& start, int64_t count, int64_t gathering,
                             int64_t scattering) {
  const Tensor sums = result_floats(0, {count, rows.size(1)}), from = with_adjacent_columns(rows);
  const Tensor first = start ? with_adjacent_columns(*start) : Tensor();
  const Edges edges{targets.size(0), indices_of(sources), indices_of(targets),
                    weights ? matrix_of(*weights) : Matrix{}};
  if (add_over_edges(edges, matrix_of(from), start ? matrix_of(first) : Matrix{}, matrix_of(sums))) return sums;
  Tensor messages = sources ? gathered(rows, *sources, gathering) : rows;
  if (weights) messages = messages.reshape({edges.count, weights->size(1), -1}).mul(weights->unsqueeze(2)).flatten(1);
  return scattered(start ? *start : sums.zero_(), targets, messages, scattering);
}

}  // namespace opweave
