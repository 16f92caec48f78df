// Batch normalisation with its activation, and group normalisation.
#pragma once

#include "../parallel.h"
#include "tensors.h"

namespace opweave {

// The input's gradient takes the place of the output's, if that is not needed again and no other place is offered.
inline Tensor gradient_image(const Pixels& after, bool is_free) {
  const Sizes sizes = after.tensor.sizes();
  return is_free && !Destinations::of(0, sizes) ? after.tensor : result_image(0, sizes);
}

// The running statistics must be dense.
inline std::tuple<Tensor, Tensor, Tensor, Tensor> fused_batch_norm(const Tensor& input, const MaybeTensor& weight,
                                                                   const MaybeTensor& bias,
                                                                   const MaybeTensor& running_mean,
                                                                   const MaybeTensor& running_variance,
                                                                   const MaybeTensor& residual, double momentum,
                                                                   double eps, double low, double high, double slope) {
  const int64_t channels = input.size(1);
  const Tensor scales = dense_or_none(weight), shifts = dense_or_none(bias);
  const Tensor mean = result_floats(1, {channels}), inverse_deviation = result_floats(2, {channels}),
               affine = result_floats(3, {2, channels});
  const Pixels output(result_image(0, input.sizes()));
  batch_norm(Pixels(input), Pixels(residual.value_or(Tensor())),
             {floats(scales), floats(shifts), floats(running_mean.value_or(Tensor())),
              floats(running_variance.value_or(Tensor())), floats(mean), floats(inverse_deviation), floats(affine)},
             momentum, eps, {float(low), float(high), float(slope)}, output);
  return {output.tensor, mean, inverse_deviation, affine};
}

inline std::tuple<Tensor, Tensor, Tensor> fused_batch_norm_backward(const Tensor& gradient, const Tensor& input,
                                                                    const Tensor& mean, const Tensor& inverse_deviation,
                                                                    const Tensor& affine, double low, double high,
                                                                    double slope, bool wants_input) {
  const bool spent = is_spent(gradient);
  const Pixels after(gradient);
  const Pixels of_input(wants_input ? gradient_image(after, spent || !after.tensor.is_same(gradient)) : Tensor());
  const Tensor of_weight = result_floats(1, {input.size(1)}), of_bias = result_floats(2, {input.size(1)});
  batch_norm_backward(after, Pixels(input), {{}, {}, {}, {}, floats(mean), floats(inverse_deviation), floats(affine)},
                      {float(low), float(high), float(slope)}, of_input, floats(of_weight), floats(of_bias));
  return {of_input.tensor, of_weight, of_bias};
}

// Threads take whole images, if there are enough of them. Otherwise they share each.
template <typename Body>
void each_image(const Tensor& images, Body body) {
  const int64_t batch = images.size(0);
  in_parallel(batch, batch < thread_count() ? 0 : 4 * images.numel() / batch, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) body(i);
  });
}

inline std::tuple<Tensor, Tensor, Tensor> group_norm_of(const Tensor& input, const MaybeTensor& weight,
                                                        const MaybeTensor& bias, int64_t batch, int64_t, int64_t,
                                                        int64_t groups, double eps) {
  const Tensor scales = dense_or_none(weight), shifts = dense_or_none(bias);
  const Tensor mean = result_floats(1, {batch, groups}), inverse_deviation = result_floats(2, {batch, groups});
  const Pixels before(input), after(result_image(0, input.sizes()));
  each_image(input, [&](int64_t i) {
    const Normalisation norm{
        floats(scales), floats(shifts), {}, {}, matrix_of(mean).row(i), matrix_of(inverse_deviation).row(i)};
    group_norm(before.image(i), groups, norm, eps, after.image(i));
  });
  return {after.tensor, mean, inverse_deviation};
}

inline std::tuple<Tensor, Tensor, Tensor> group_norm_gradient(const Tensor& gradient, const Tensor& input,
                                                              const Tensor& mean, const Tensor& inverse_deviation,
                                                              const MaybeTensor& weight, int64_t batch,
                                                              int64_t channels, int64_t, int64_t groups,
                                                              std::array<bool, 3> wanted) {
  const bool spent = is_spent(gradient);
  const Pixels after(gradient), before(input);
  const Pixels of_input(gradient_image(after, spent || !after.tensor.is_same(gradient)));
  const Tensor scales = dense_or_none(weight), means = mean.contiguous(),
               inverse_deviations = inverse_deviation.contiguous();
  const Tensor by_image = new_floats({2, batch, channels}), of_weight = result_floats(1, {channels}),
               of_bias = result_floats(2, {channels});
  const Matrix weight_terms = matrix_of(by_image, 0), bias_terms = matrix_of(by_image, 1);
  each_image(input, [&](int64_t i) {
    const Normalisation norm{
        floats(scales), {}, {}, {}, floats(means) + i * groups, floats(inverse_deviations) + i * groups};
    group_norm_backward(after.image(i), before.image(i), groups, norm, of_input.image(i), weight_terms.row(i),
                        bias_terms.row(i));
  });
  sum_rows(weight_terms, floats(of_weight));
  sum_rows(bias_terms, floats(of_bias));
  return {wanted[0] ? of_input.tensor : Tensor(), wanted[1] ? of_weight : Tensor(), wanted[2] ? of_bias : Tensor()};
}

}  // namespace opweave
