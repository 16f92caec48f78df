// 2-D convolutions and average pooling on channels_last images, with the arguments of PyTorch's own.
#pragma once

#include <ATen/ops/convolution_backward_ops.h>

#include <cmath>

#include "../parallel.h"
#include "tensors.h"

namespace opweave {

inline Window window_between(Sizes input, Sizes output, Sizes kernel, Sizes stride, Sizes padding, Sizes dilation) {
  return {input[0],
          {input[2], output[2], kernel.front(), stride.front(), padding.front(), dilation.front()},
          {input[3], output[3], kernel.back(), stride.back(), padding.back(), dilation.back()}};
}

// A transposed convolution is a plain one run backwards, so `narrow` is its input and `wide` its output.
template <typename T>
class Convolution {
  using Filters = std::conditional_t<std::is_same_v<T, float>, f32::Filters, f64::Filters>;

 public:
  Convolution(Sizes wide, Sizes narrow, const Tensor& weight, Sizes stride, Sizes padding, Sizes dilation,
              int64_t groups)
      : window_(window_between(wide, narrow, weight.sizes().slice(2), stride, padding, dilation)),
        groups_(groups),
        by_channel_(groups > 1 && wide[1] == narrow[1] && kAreNarrow(weight.size(1))),
        weight_(weight.is_contiguous(at::MemoryFormat::ChannelsLast) && !by_channel_ ? weight : weight.contiguous()) {}

  Tensor apply(Towards towards, const PixelsOf<T>& source, const Tensor& bias, Sizes sizes) const {
    const PixelsOf<T> target(result_image(0, sizes, kType<T>));
    if (by_channel_) {
      convolve_channels(window_, towards, weight_.size(1), source, values_of<T>(weight_), values_of<T>(bias), target);
      return target.tensor;
    }
    each_group([&](int64_t i) {
      const T* own_bias = bias.defined() ? values_of<T>(bias) + i * target.columns / groups_ : nullptr;
      convolve(window_, towards, source.group(i, groups_), filters(weight_, i), own_bias, target.group(i, groups_));
    });
    return target.tensor;
  }

  Tensor weight_gradient(const PixelsOf<T>& wide, const PixelsOf<T>& narrow) const {
    const Tensor result = weight_.is_contiguous() ? result_floats(1, weight_.sizes(), kType<T>)
                                                  : result_image(1, weight_.sizes(), kType<T>);
    if (by_channel_) {
      channel_filter_gradient(window_, weight_.size(1), wide, narrow, values_of<T>(result));
    } else if (groups_ == 1 && window_.taps() == 1 && keeps_pixels()) {
      multiply(narrow.transposed(), wide, nullptr,
               {values_of<T>(result), narrow.columns, wide.columns, wide.columns, 1});
    } else {
      each_group([&](int64_t i) {
        filter_gradient(window_, wide.group(i, groups_), narrow.group(i, groups_), filters(result, i));
      });
    }
    return result;
  }

  // Our kernels skip the padding. PyTorch's may multiply its zeros, and zero times NaN or infinity is NaN.
  // A pixel that any tap reaches shows in that tap's gradient for every input channel, so the first channel tells.
  bool may_have_skipped_a_nan(const Tensor& weight_gradient, const PixelsOf<T>& narrow) const {
    if (window_.y.padding + window_.x.padding == 0) return false;
    if (!reaches_the_image(window_.y) || !reaches_the_image(window_.x)) return !is_finite(narrow);
    const Filters all = filters(weight_gradient, 0);
    return !is_finite({all.data, weight_gradient.size(0), window_.taps(), all.output_stride, all.tap_stride});
  }

 private:
  static constexpr auto kAreNarrow = std::is_same_v<T, float> ? f32::are_groups_narrow : f64::are_groups_narrow;

  // Threads take whole groups if that is fair, which spares them a barrier after each.
  template <typename Body>
  void each_group(Body body) const {
    const int64_t threads = thread_count(), parts = groups_ % threads == 0 || groups_ >= 8 * threads ? threads : 1;
    in_parts(parts, [&](int64_t part) {
      for (int64_t i = groups_ * part / parts; i < groups_ * (part + 1) / parts; ++i) body(i);
    });
  }

  // Whether every output has a tap that is not in the padding.
  static bool reaches_the_image(const Window::Axis& axis) {
    return axis.padding <= axis.dilation * (axis.kernel - 1) && axis.dilation <= axis.input;
  }

  static bool is_finite(const MatrixOf<T>& matrix) {
    for (int64_t row = 0; row < matrix.rows; ++row) {
      for (int64_t column = 0; column < matrix.columns; ++column) {
        if (!std::isfinite(matrix.row(row)[column * matrix.column_stride])) return false;
      }
    }
    return true;
  }

  bool keeps_pixels() const {
    return window_.y.stride * window_.x.stride == 1 && window_.y.padding + window_.x.padding == 0;
  }

  Filters filters(const Tensor& weight, int64_t group) const {
    const int64_t taps = window_.taps(), inputs = weight.size(1);
    const bool taps_inside = weight.is_contiguous();
    return {values_of<T>(weight) + group * weight.numel() / groups_, inputs * taps, taps_inside ? taps : 1,
            taps_inside ? 1 : inputs};
  }

  Window window_;
  int64_t groups_;
  bool by_channel_;
  Tensor weight_;
};

template <typename T>
Tensor convolution(const Tensor& input, const Tensor& weight, const MaybeTensor& bias, Sizes stride, Sizes padding,
                   Sizes dilation, bool transposed, Sizes output_padding, int64_t groups) {
  at::DimVector output{input.size(0), transposed ? weight.size(1) * groups : weight.size(0)};
  for (int axis : {0, 1}) {
    auto own = [&](Sizes values) { return axis ? values.back() : values.front(); };
    const int64_t size = input.size(2 + axis),
                  overhang = own(dilation) * (weight.size(2 + axis) - 1) - 2 * own(padding);
    output.push_back(transposed ? (size - 1) * own(stride) + overhang + own(output_padding) + 1
                                : (size - overhang - 1) / own(stride) + 1);
  }
  const Sizes wide = transposed ? Sizes(output) : input.sizes(), narrow = transposed ? input.sizes() : Sizes(output);
  return Convolution<T>(wide, narrow, weight, stride, padding, dilation, groups)
      .apply(transposed ? Towards::kInput : Towards::kOutput, PixelsOf<T>(input), dense_or_none(bias), output);
}

template <typename T>
std::tuple<Tensor, Tensor, Tensor> convolution_backward(const Tensor& gradient, const Tensor& input,
                                                        const Tensor& weight, at::OptionalIntArrayRef, Sizes stride,
                                                        Sizes padding, Sizes dilation, bool transposed,
                                                        Sizes output_padding, int64_t groups,
                                                        std::array<bool, 3> wanted) {
  const Convolution<T> plain((transposed ? gradient : input).sizes(), (transposed ? input : gradient).sizes(), weight,
                             stride, padding, dilation, groups);
  const PixelsOf<T> after(gradient);
  Tensor of_input, of_weight;
  if (wanted[0]) of_input = plain.apply(transposed ? Towards::kOutput : Towards::kInput, after, {}, input.sizes());
  if (wanted[1]) {
    const PixelsOf<T> before(input);
    const PixelsOf<T>&wide = transposed ? after : before, &narrow = transposed ? before : after;
    of_weight = plain.weight_gradient(wide, narrow);
    if (plain.may_have_skipped_a_nan(of_weight, narrow)) {
      of_weight = std::get<1>(at::_ops::convolution_backward::call(
          gradient.contiguous(), input.contiguous(), weight.contiguous(), std::nullopt,
          c10::fromIntArrayRefSlow(stride), c10::fromIntArrayRefSlow(padding), c10::fromIntArrayRefSlow(dilation),
          transposed, c10::fromIntArrayRefSlow(output_padding), groups, {false, true, false}));
    }
  }
  const Tensor of_bias = wanted[2] ? result_floats(2, {after.columns}, kType<T>) : Tensor();
  if (wanted[2]) sum_rows(after, values_of<T>(of_bias));
  return {of_input, of_weight, of_bias};
}

// These two are offered only where the image already is the matrix: 1 x 1, with one group and no stride or padding.
inline Tensor as_matrix(const Tensor& image) { return image.permute({0, 2, 3, 1}).reshape({-1, image.size(1)}); }

inline Tensor as_image(const Tensor& matrix, Sizes like) {
  return matrix.view({like[0], like[2], like[3], -1}).permute({0, 3, 1, 2});
}

inline Tensor blas_convolution(const Tensor& input, const Tensor& weight, const MaybeTensor& bias, Sizes, Sizes, Sizes,
                               bool, Sizes, int64_t) {
  const Tensor pixels = as_matrix(input), filters = as_matrix(weight).t();
  return as_image(bias && bias->defined() ? bias->addmm(pixels, filters) : pixels.mm(filters), input.sizes());
}

inline std::tuple<Tensor, Tensor, Tensor> blas_convolution_backward(const Tensor& gradient, const Tensor& input,
                                                                    const Tensor& weight, at::OptionalIntArrayRef,
                                                                    Sizes, Sizes, Sizes, bool, Sizes, int64_t,
                                                                    std::array<bool, 3> wanted) {
  const Tensor after = as_matrix(gradient);
  return {wanted[0] ? as_image(after.mm(as_matrix(weight)), input.sizes()) : Tensor(),
          wanted[1] ? after.t().mm(as_matrix(input)).view(weight.sizes()) : Tensor(),
          wanted[2] ? after.sum(Sizes{0}) : Tensor()};
}

// Pooling is offered only where every window has one divisor.
template <typename T>
Tensor pool(Towards towards, const Tensor& source, Sizes input, Sizes kernel, Sizes stride, Sizes padding) {
  if (stride.empty()) stride = kernel;
  const int64_t output[] = {input[0], input[1], (input[2] + 2 * padding.front() - kernel.front()) / stride.front() + 1,
                            (input[3] + 2 * padding.back() - kernel.back()) / stride.back() + 1};
  const Window window = window_between(input, output, kernel, stride, padding, {1});
  const PixelsOf<T> target(result_image(0, towards == Towards::kOutput ? Sizes(output) : input, kType<T>));
  average_windows(window, towards, PixelsOf<T>(source), target);
  return target.tensor;
}

template <typename T>
Tensor avg_pool2d(const Tensor& input, Sizes kernel, Sizes stride, Sizes padding, bool, bool, std::optional<int64_t>) {
  return pool<T>(Towards::kOutput, input, input.sizes(), kernel, stride, padding);
}

template <typename T>
Tensor avg_pool2d_backward(const Tensor& gradient, const Tensor& input, Sizes kernel, Sizes stride, Sizes padding, bool,
                           bool, std::optional<int64_t>) {
  return pool<T>(Towards::kInput, gradient, input.sizes(), kernel, stride, padding);
}

}  // namespace opweave
