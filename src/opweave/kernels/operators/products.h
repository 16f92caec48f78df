// Matrix products by opweave's own innermost kernel, and by oneDNN's.
#pragma once

#include "../parallel.h"
#include "direct.h"

namespace at::native::cpublas {
// PyTorch's door to the kernels that oneDNN generates for one shape.
__attribute__((weak)) void brgemm(int64_t rows, int64_t columns, int64_t depth, int64_t left_pitch, int64_t right_pitch,
                                  int64_t result_pitch, bool adds, const float* left, const float* right, float* result,
                                  bool is_interleaved);
}  // namespace at::native::cpublas

namespace opweave {

inline Tensor new_product(const Tensor& left, int64_t columns) {
  at::DimVector sizes(left.sizes());
  sizes.back() = columns;
  return result_floats(0, sizes, left.scalar_type());
}

// One matrix, or a batch of them.
template <typename T>
struct Matrices {
  explicit Matrices(const Layout& layout)
      : count(layout.sizes.size() == 3 ? layout.sizes[0] : 1), step(layout.strides[0]) {
    const size_t rows = layout.sizes.size() - 2;
    shape = {nullptr, layout.sizes[rows], layout.sizes[rows + 1], layout.strides[rows], layout.strides[rows + 1]};
  }

  MatrixOf<T> at(void* data, int64_t index) const {
    return {static_cast<T*>(data) + index * step, shape.rows, shape.columns, shape.row_stride, shape.column_stride};
  }

  int64_t count, step;
  MatrixOf<T> shape;
};

template <typename T>
struct Product {
  // `tensors` are the left matrix, the right one and the result.
  explicit Product(const Layout* tensors) : left(tensors[0]), right(tensors[1]), result(tensors[2]) {
    result.shape.column_stride = 1;
  }

  void operator()(const void* bias, void* left_data, void* right_data, void* result_data) const {
    auto some = [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        multiply(left.at(left_data, i), right.at(right_data, i), static_cast<const T*>(bias),
                 result.at(result_data, i));
      }
    };
    if (left.count == 1 || left.count < thread_count()) return some(0, left.count);
    in_parallel(left.count, result.shape.rows * result.shape.columns * left.shape.columns / 16, some);
  }

  Matrices<T> left, right, result;
};

template <typename T>
Tensor biased_product(const Tensor& bias, const Tensor& left, const Tensor& any_right) {
  const Tensor right = packable(any_right), result = new_product(left, right.size(-1));
  const Layout layouts[] = {Layout::of(left), Layout::of(right), Layout::of(result)};
  const Product<T> product(layouts);
  product(values_of<T>(bias), values_of<T>(left), values_of<T>(right), values_of<T>(result));
  return result;
}

template <typename T>
DirectCall direct_product_in(const CallSite& site) {
  const int first = site.first_result - 2;
  const Product<T> product(&site.tensors[first]);
  const bool is_packable = product.right.shape.row_stride == 1 || product.right.shape.column_stride == 1;
  const bool has_dense_rows =
      site.tensors.back().has_adjacent_columns() && (!first || site.tensors[0].has_adjacent_columns());
  if (!is_packable || !has_dense_rows) return {};
  return [=](char* const* data) { product(first ? data[0] : nullptr, data[first], data[first + 1], data[first + 2]); };
}

// For matmul and addmm.
inline DirectCall direct_product(const CallSite& site) {
  const at::ScalarType type = site.tensors[0].dtype;
  if (type == at::kBFloat16) return {};
  return type == at::kDouble ? direct_product_in<double>(site) : direct_product_in<float>(site);
}

template <typename T>
class TiledProduct final : public TiledCall {
 public:
  explicit TiledProduct(const CallSite& site)
      : first_(site.first_result - 2),
        is_batch_(site.tensors[first_].sizes.size() == 3),
        whole_(&site.tensors[first_]) {
    TORCH_CHECK(direct_product(site), "a product cannot run in tiles");
  }

  int64_t rows() const override { return is_batch_ ? whole_.left.count : whole_.left.shape.rows; }

  void run(char* const* data, const Tile& tile) override {
    const int64_t begin = tile.begin(rows()), count = tile.end(rows()) - begin;
    Product<T> own = whole_;
    if (is_batch_) {
      own.left.count = count;
    } else {
      own.left.shape.rows = own.result.shape.rows = count;
    }
    auto from = [&](int tensor, const Matrices<T>& matrices) { return matrices.at(data[first_ + tensor], begin).data; };
    void* right = is_batch_ ? static_cast<void*>(from(1, own.right)) : data[first_ + 1];
    if (count) own(first_ ? data[0] : nullptr, from(0, own.left), right, from(2, own.result));
  }

 private:
  const int first_;  // The left matrix, which follows any bias.
  const bool is_batch_;
  Product<T> whole_;
};

inline std::unique_ptr<TiledCall> tiled_product(const CallSite& site) {
  if (site.tensors[0].dtype == at::kDouble) return std::make_unique<TiledProduct<double>>(site);
  return std::make_unique<TiledProduct<float>>(site);
}

template <typename T>
Tensor matmul(const Tensor& left, const Tensor& right) {
  return biased_product<T>({}, left, right);
}

// Both kinds of addmm are offered only where the bias is a row, and beta = alpha = 1.
template <typename T>
Tensor addmm(const Tensor& bias, const Tensor& left, const Tensor& right, const at::Scalar&, const at::Scalar&) {
  return biased_product<T>(bias.contiguous(), left, right);
}

template <typename T>
void add_product_in(const Tensor& total, const Tensor& left, const Tensor& right) {
  auto matrix = [](const Tensor& tensor) { return Matrices<T>(Layout::of(tensor)).at(values_of<T>(tensor), 0); };
  add_product(matrix(left), matrix(right), matrix(total));
}

// Offered only where beta = alpha = 1, and the total's columns are adjacent.
inline Tensor& addmm_(Tensor& total, const Tensor& left, const Tensor& right, const at::Scalar&, const at::Scalar&) {
  (total.scalar_type() == at::kDouble ? add_product_in<double> : add_product_in<float>)(total, left, packable(right));
  return total;
}

inline Tensor pack(const Tensor& right) {
  const Tensor packed = result_floats(0, {packed_size(right.size(0), right.size(1))});
  pack_matrix(matrix_of(packable(right)), floats(packed));
  return packed;
}

inline int64_t packed_floats(int64_t rows, int64_t columns) { return packed_size(rows, columns); }

inline Tensor packed_matmul(const MaybeTensor& bias, const Tensor& left, const Tensor& packed, int64_t columns) {
  const Tensor result = new_product(left, columns);
  multiply_packed(matrix_of(left), floats(packed), floats(dense_or_none(bias)), matrix_of(result));
  return result;
}

inline DirectCall direct_packed_product(const CallSite& site) {
  const int first = site.first_result - 2;
  const Matrices<float> left(site.tensors[first]), result(site.tensors[first + 2]);
  if (result.shape.column_stride != 1 || (first && !site.tensors[0].has_adjacent_columns())) return {};
  return [=](char* const* data) {
    const float *packed = reinterpret_cast<float*>(data[first + 1]), *bias = reinterpret_cast<float*>(data[0]);
    multiply_packed(left.at(data[first], 0), packed, first ? bias : nullptr, result.at(data[first + 2], 0));
  };
}

inline void brgemm(const Matrix& left, const Matrix& right, const Matrix& result, bool adds) {
  at::native::cpublas::brgemm(left.rows, right.columns, right.rows, left.row_stride, right.row_stride,
                              result.row_stride, adds, left.data, right.data, result.data, false);
}

inline Tensor onednn_product(const Tensor& bias, const Tensor& any_left, const Tensor& any_right) {
  const bool has_own_rows = any_left.stride(1) == 1 ? any_left.stride(0) >= any_left.size(1) : any_left.stride(0) == 1;
  const Tensor left = has_own_rows ? any_left : any_left.clone(at::MemoryFormat::Contiguous),
               right = packable(any_right);
  TORCH_CHECK(&at::native::cpublas::brgemm != nullptr, "this build of PyTorch has no brgemm");
  const Tensor result = new_product(left, right.size(1));
  multiply_with(brgemm, matrix_of(left), matrix_of(right), floats(bias), matrix_of(result));
  return result;
}

inline Tensor onednn_matmul(const Tensor& left, const Tensor& right) { return onednn_product({}, left, right); }

inline Tensor onednn_addmm(const Tensor& bias, const Tensor& left, const Tensor& right, const at::Scalar&,
                           const at::Scalar&) {
  return onednn_product(bias.contiguous(), left, right);
}

}  // namespace opweave
