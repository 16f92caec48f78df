// Copies that transpose, and sums over all but the innermost dimension.
#pragma once

#include "../parallel.h"
#include "tensors.h"

namespace opweave {

// Offered only for a contiguous copy of three dimensions, whose middle one has a stride of 1.
inline Tensor transposing_clone(const Tensor& source, std::optional<at::MemoryFormat>) {
  constexpr int64_t kBand = 64;
  const Tensor copy = result_floats(0, source.sizes());
  const int64_t rows = source.size(1), columns = source.size(2), bands = (columns + kBand - 1) / kBand;
  in_parallel(source.size(0) * bands, rows * kBand, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const Matrix from = matrix_of(source, task / bands).transposed(), to = matrix_of(copy, task / bands);
      const int64_t first = task % bands * kBand, count = std::min(kBand, columns - first);
      copy_transposed({from.row(first), count, rows, from.row_stride, 1},
                      {to.data + first, rows, count, to.row_stride, 1});
    }
  });
  return copy;
}

// Offered only for a dense tensor, where one dimension is left and has a stride of 1.
inline Tensor column_sum(const Tensor& source, at::OptionalIntArrayRef dims, bool keeps_dims,
                         std::optional<at::ScalarType>) {
  at::DimVector sizes;
  for (int64_t dim = 0; dim < source.dim(); ++dim) {
    const bool is_summed =
        std::any_of(dims->begin(), dims->end(), [&](int64_t own) { return own == dim || own == dim - source.dim(); });
    if (!is_summed || keeps_dims) sizes.push_back(is_summed ? 1 : source.size(dim));
  }
  const Tensor sums = new_floats(sizes);
  sum_rows({floats(source), source.numel() / sums.numel(), sums.numel(), sums.numel(), 1}, floats(sums));
  return sums;
}

}  // namespace opweave
