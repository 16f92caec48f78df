// Matrix products by opweave's own kernel, and by oneDNN's.
#pragma once

#include "../parallel.h"
#include "tensors.h"

namespace at::native {
// PyTorch uses this for reduced precision only, but in float32 it beats MKL on some processors.
__attribute__((weak)) void mkldnn_matmul(const Tensor&, const Tensor&, const Tensor& result, float beta, float alpha);
}  // namespace at::native

namespace opweave {

inline Tensor new_product(const Tensor& left, int64_t columns) {
  at::DimVector sizes(left.sizes());
  sizes.back() = columns;
  return new_floats(sizes);
}

inline Tensor biased_product(const Tensor& bias, const Tensor& left, const Tensor& any_right) {
  const Tensor right = packable(any_right), result = new_product(left, right.size(-1));
  auto one = [&](int64_t i) { multiply(matrix_of(left, i), matrix_of(right, i), floats(bias), matrix_of(result, i)); };
  const int64_t count = left.dim() == 3 ? left.size(0) : 1;
  in_parallel(count, count < thread_count() ? 0 : result.numel() / count * left.size(-1) / 16,
              [&](int64_t begin, int64_t end) {
                for (int64_t i = begin; i < end; ++i) one(i);
              });
  return result;
}

inline Tensor matmul(const Tensor& left, const Tensor& right) { return biased_product({}, left, right); }

// Both kinds of addmm are offered only where the bias is a row, and beta = alpha = 1.
inline Tensor addmm(const Tensor& bias, const Tensor& left, const Tensor& right, const at::Scalar&, const at::Scalar&) {
  return biased_product(bias.contiguous(), left, right);
}

inline Tensor pack(const Tensor& right) {
  const Tensor packed = new_floats({packed_size(right.size(0), right.size(1))});
  pack_matrix(matrix_of(packable(right)), floats(packed));
  return packed;
}

inline int64_t packed_floats(int64_t rows, int64_t columns) { return packed_size(rows, columns); }

inline Tensor packed_matmul(const MaybeTensor& bias, const Tensor& left, const Tensor& packed, int64_t columns) {
  const Tensor result = new_product(left, columns);
  multiply_packed(matrix_of(left), floats(packed), floats(dense_or_none(bias)), matrix_of(result));
  return result;
}

inline Tensor onednn_matmul(const Tensor& left, const Tensor& right) {
  TORCH_CHECK(&at::native::mkldnn_matmul != nullptr, "this build of PyTorch has no oneDNN matrix product");
  auto dense = [](const Tensor& matrices) {  // It is fast only on those, by rows or by columns.
    return matrices.is_contiguous() || matrices.transpose(-1, -2).is_contiguous() ? matrices : matrices.contiguous();
  };
  const Tensor result = new_product(left, right.size(-1));
  at::native::mkldnn_matmul(dense(left), dense(right), result, 0, 1);
  return result;
}

inline Tensor onednn_addmm(const Tensor& bias, const Tensor& left, const Tensor& right, const at::Scalar&,
                           const at::Scalar&) {
  return onednn_matmul(left, right).add_(bias);
}

}  // namespace opweave
