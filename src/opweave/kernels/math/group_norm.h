// Group normalisation of one image with adjacent channels. It stays in the cache, so the variance gets its own pass.
#pragma once

#include <cmath>
#include <numeric>

#include "columns.h"

namespace opweave {

// The sum of each group's values, for each of its channels.
inline std::vector<double> by_group(const double* values, int64_t channels, int64_t groups) {
  std::vector<double> sums(channels);
  for (int64_t first = 0, width = channels / groups; first < channels; first += width) {
    std::fill_n(&sums[first], width, std::accumulate(values + first, values + first + width, 0.0));
  }
  return sums;
}

// In float64 throughout. A mean that is a few roundings off would be all the variance of a constant group.
inline std::vector<double> precise_column_sums(const Matrix& matrix) {
  const auto in_float32 = [](Range, float*, float*) {};
  return sum_columns<1>(matrix, in_float32, [matrix](Range rows, const float*, const float*, double* totals) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const float* values = matrix.row(row);
#pragma omp simd
      for (int64_t i = 0; i < matrix.columns; ++i) totals[i] += values[i];
    }
  });
}

// result = gradient * factors + (input - means) * slopes + shifts, by channel. There may be no gradient.
__attribute__((noinline)) inline void combine(const Matrix& gradient, const float* factors, const Matrix& input,
                                              const float* means, const float* slopes, const float* shifts,
                                              const Matrix& result) {
  latest_first(input, [=](Range range) {
    const Matrix after = gradient, from = input, to = result;
    each_vector(range, from.columns, [&](Range rows, int64_t at, First lanes) {
      const Vec mean = lanes.load(means + at), slope = lanes.load(slopes + at), shift = lanes.load(shifts + at);
      const Vec factor = after.data ? lanes.load(factors + at) : Vec{};
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        const Vec value = (lanes.load(from.row(row) + at) - mean) * slope + shift;
        lanes.store(to.row(row) + at, after.data ? value + factor * lanes.load(after.row(row) + at) : value);
      }
    });
  });
}

// For each channel: the sum of (left - left_means), and then that of (left - left_means) * (right - right_means).
__attribute__((noinline)) inline std::vector<double> centred_sums(const Matrix& left, const float* left_means,
                                                                  const Matrix& right, const float* right_means) {
  return sum_column_pairs(left, [=](Range range, float* sums, float* products) {
    const Matrix one = left, other = right;
    each_vector(range, one.columns, [&](Range rows, int64_t at, First lanes) {
      const Vec left_mean = left_means ? lanes.load(left_means + at) : Vec{}, right_mean = lanes.load(right_means + at);
      Vec sum{}, product{};
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        const Vec value = lanes.load(one.row(row) + at) - left_mean;
        sum += value;
        product += value * (lanes.load(other.row(row) + at) - right_mean);
      }
      store(sums + at, load(sums + at) + sum);
      store(products + at, load(products + at) + product);
    });
  });
}

void group_norm(const Matrix& input, int64_t groups, const Normalisation& norm, double eps, const Matrix& output) {
  const int64_t channels = input.columns, width = channels / groups, count = input.rows * width;
  std::vector<float> means(channels), slopes(channels), shifts(channels);
  const auto sums = by_group(precise_column_sums(input).data(), channels, groups);
  for (int64_t i = 0; i < channels; ++i) means[i] = sums[i] / count;
  const auto squares =
      by_group(&centred_sums(input, means.data(), input, means.data())[whole_vectors(channels)], channels, groups);
  for (int64_t i = 0; i < channels; ++i) {
    const float variance = float(squares[i]) / count;  // It overflows where PyTorch's sum in float32 does.
    const float inverse_deviation = 1 / std::sqrt(variance + float(eps));
    norm.mean[i / width] = means[i];
    norm.inverse_deviation[i / width] = inverse_deviation;
    slopes[i] = inverse_deviation * (norm.weight ? norm.weight[i] : 1);
    shifts[i] = norm.bias ? norm.bias[i] : 0;
  }
  combine({}, nullptr, input, means.data(), slopes.data(), shifts.data(), output);
}

void group_norm_backward(const Matrix& gradient, const Matrix& input, int64_t groups, const Normalisation& norm,
                         const Matrix& of_input, float* of_weight, float* of_bias) {
  const int64_t channels = input.columns, width = channels / groups, count = input.rows * width;
  std::vector<float> means(channels), factors(channels), slopes(channels), shifts(channels);
  for (int64_t i = 0; i < channels; ++i) means[i] = norm.mean[i / width];
  auto totals = centred_sums(gradient, nullptr, input, means.data());
  double *sums = totals.data(), *products = sums + whole_vectors(channels);
  for (int64_t i = 0; i < channels; ++i) {
    const float inverse_deviation = norm.inverse_deviation[i / width];
    of_bias[i] = sums[i];
    of_weight[i] = products[i] * inverse_deviation;
    factors[i] = inverse_deviation * (norm.weight ? norm.weight[i] : 1);
    sums[i] *= factors[i];
    products[i] *= double(factors[i]) * inverse_deviation * inverse_deviation;
  }
  const auto group_sums = by_group(sums, channels, groups), group_products = by_group(products, channels, groups);
  for (int64_t i = 0; i < channels; ++i) {
    shifts[i] = -group_sums[i] / count;
    slopes[i] = -group_products[i] / count;
  }
  combine(gradient, factors.data(), input, means.data(), slopes.data(), shifts.data(), of_input);
}

}  // namespace opweave
