// PyTorch's tensors as the matrices that math/kernels.h takes. What has other strides is copied.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>

#include "../math/kernels.h"

namespace opweave {

using at::Tensor;
using Sizes = at::IntArrayRef;
using MaybeTensor = std::optional<Tensor>;

template <typename T>
using MatrixOf = std::conditional_t<std::is_same_v<T, float>, Matrix, f64::Matrix>;

template <typename T>
constexpr at::ScalarType kType = c10::CppTypeToScalarType<T>::value;

template <typename T>
T* values_of(const Tensor& tensor) {
  return tensor.defined() ? const_cast<T*>(tensor.const_data_ptr<T>()) : nullptr;
}

inline float* floats(const Tensor& tensor) { return values_of<float>(tensor); }

inline Tensor dense_or_none(const MaybeTensor& tensor) {
  return tensor && tensor->defined() ? tensor->contiguous() : Tensor();
}

inline Tensor new_floats(Sizes sizes) { return at::detail::empty_cpu(sizes, at::kFloat); }

// For two dimensions or four, with adjacent channels.
inline Tensor new_image(Sizes sizes, at::ScalarType type = at::kFloat) {
  const auto format = sizes.size() == 2 ? at::MemoryFormat::Contiguous : at::MemoryFormat::ChannelsLast;
  return at::detail::empty_cpu(sizes, type, false, format);
}

// While it exists, it offers this thread's kernel the tensors that its results should go to. Some may be undefined.
class Destinations {
 public:
  explicit Destinations(std::span<const Tensor> tensors) : before_(std::exchange(offered_, tensors)) {}
  ~Destinations() { offered_ = before_; }

  static const Tensor* of(size_t result, Sizes sizes, at::ScalarType type = at::kFloat) {
    const bool fits = result < offered_.size() && offered_[result].defined() && offered_[result].sizes() == sizes;
    return fits && offered_[result].scalar_type() == type ? &offered_[result] : nullptr;
  }

 private:
  static inline thread_local std::span<const Tensor> offered_;
  std::span<const Tensor> before_;
};

// As `new_floats` and `new_image`, for a kernel's result at that position.
inline Tensor result_floats(size_t result, Sizes sizes, at::ScalarType type = at::kFloat) {
  const Tensor* offered = Destinations::of(result, sizes, type);
  return offered && offered->is_contiguous() ? *offered : Tensor(at::detail::empty_cpu(sizes, type));
}

inline Tensor result_image(size_t result, Sizes sizes, at::ScalarType type = at::kFloat) {
  if (sizes.size() == 2) return result_floats(result, sizes, type);
  const Tensor* offered = Destinations::of(result, sizes, type);
  return offered && offered->is_contiguous(at::MemoryFormat::ChannelsLast) ? *offered : new_image(sizes, type);
}

// The executor lets go of a buffer before its last reader runs. Writing over it spares the cache a buffer.
inline bool is_spent(const Tensor& tensor) {
  return tensor.use_count() == 1 && tensor.storage().use_count() == 1 && tensor.storage_offset() == 0 &&
         tensor.storage().nbytes() == tensor.nbytes() && tensor.is_non_overlapping_and_dense();
}

inline Matrix matrix_of(const Tensor& matrices, int64_t index = 0) {
  return {floats(matrices) + index * matrices.stride(0), matrices.size(-2), matrices.size(-1), matrices.stride(-2),
          matrices.stride(-1)};
}

inline Tensor packable(const Tensor& right) {
  return right.stride(-1) == 1 || right.stride(-2) == 1 ? right : right.contiguous();
}

// A matrix with a row per pixel. It keeps its tensor alive.
template <typename T>
struct PixelsOf : MatrixOf<T> {
  using Matrix = MatrixOf<T>;
  using Matrix::data, Matrix::rows, Matrix::columns, Matrix::row_stride;

  explicit PixelsOf(const Tensor& image) : Matrix{}, tensor(image) {
    if (!image.defined()) return;
    if (!describe()) {
      tensor = new_image(image.sizes(), image.scalar_type()).copy_(image);
      describe();
    }
  }

  Matrix group(int64_t index, int64_t groups) const {
    return {data + index * columns / groups, rows, columns / groups, row_stride, 1};
  }

  Matrix image(int64_t index) const {
    const int64_t pixels = rows / tensor.size(0);
    return {this->row(index * pixels), pixels, columns, row_stride, 1};
  }

  Tensor tensor;

 private:
  bool describe() {
    static_cast<Matrix&>(*this) = {values_of<T>(tensor), 1, tensor.size(1), tensor.size(1), 1};
    for (int64_t dim = tensor.dim() - 1; dim >= 0; --dim) {
      if (dim == 1 || tensor.size(dim) == 1) continue;
      if (rows == 1) row_stride = tensor.stride(dim);
      if (tensor.stride(dim) != rows * row_stride) return false;
      rows *= tensor.size(dim);
    }
    return columns == 1 || tensor.stride(1) == 1;
  }
};

using Pixels = PixelsOf<float>;

}  // namespace opweave
