// Batch normalisation in training, together with what follows it. Memory bounds it, so each direction makes two passes:
// one for sums, and one for results. The backward pass computes the activation's input again instead of reading it.
#pragma once

#include <cmath>

#include "columns.h"

namespace opweave {

constexpr double kMostCancellation = 16;  // The variance may lose four bits.

// In float64 and two passes, for up to a vector of columns.
inline void find_moments_exactly(const Matrix& input, Range columns, float* means, float* variances) {
  double sums[kLanes] = {}, squares[kLanes] = {};
  for (int64_t row = 0; row < input.rows; ++row) {
    const float* values = input.row(row) + columns.begin;
#pragma omp simd
    for (int64_t i = 0; i < columns.size(); ++i) sums[i] += values[i];
  }
  for (double& sum : sums) sum /= input.rows;
  for (int64_t row = 0; row < input.rows; ++row) {
    const float* values = input.row(row) + columns.begin;
#pragma omp simd
    for (int64_t i = 0; i < columns.size(); ++i) squares[i] += (values[i] - sums[i]) * (values[i] - sums[i]);
  }
  for (int64_t i = 0; i < columns.size(); ++i) {
    means[columns.begin + i] = sums[i];
    variances[columns.begin + i] = squares[i] / input.rows;
  }
}

// One pass. Each block of rows takes its moments about its first row, so that a large mean does not cancel the
// variance. That row may be an outlier, and then the squares are far larger than the variance: such columns are done
// again.
inline void find_statistics(const Matrix& input, const Normalisation& norm, double momentum, double eps) {
  const int64_t columns = input.columns, pitch = whole_vectors(columns);
  const auto totals = sum_columns<3>(
      input,
      [input](Range range, float* sums, float* squares) {
        each_vector(range, input.columns, [&](Range rows, int64_t at, First lanes) {
          const Vec centre = lanes.load(input.row(range.begin) + at);
          Vec sum{}, square{};
          for (int64_t row = rows.begin; row < rows.end; ++row) {
            const Vec value = lanes.load(input.row(row) + at) - centre;
            sum += value;
            square += value * value;
          }
          store(sums + at, load(sums + at) + sum);
          store(squares + at, load(squares + at) + square);
        });
      },
      [input, pitch](Range rows, const float* sums, const float* squares, double* all_sums) {
        double *all_squares = all_sums + pitch, *rounded_squares = all_sums + 2 * pitch;
        const float *centre = input.row(rows.begin), *origin = input.data;
        const double count = rows.size();
#pragma omp simd
        for (int64_t i = 0; i < input.columns; ++i) {
          const double moved = double(centre[i]) - origin[i];
          all_sums[i] += sums[i] + count * moved;
          all_squares[i] += squares[i] + moved * (2.0 * sums[i] + count * moved);
          rounded_squares[i] += squares[i];
        }
      });
  const double share = 1.0 / input.rows, unbiased = input.rows / (input.rows - 1.0);
  std::vector<float> variances(columns);
#pragma omp simd
  for (int64_t i = 0; i < columns; ++i) {
    const double moved = totals[i] * share, variance = totals[pitch + i] * share - moved * moved;
    norm.mean[i] = input.data[i] + moved;
    const bool is_accurate = totals[2 * pitch + i] * share <= kMostCancellation * variance && variance < INFINITY;
    variances[i] = is_accurate ? variance : NAN;
  }
  for (int64_t at = 0; at < columns; at += kLanes) {
    const Range own{at, std::min(at + kLanes, columns)};
    const auto is_nan = [](float variance) { return variance != variance; };
    if (std::any_of(&variances[own.begin], variances.data() + own.end, is_nan)) {
      find_moments_exactly(input, own, norm.mean, variances.data());
    }
  }
#pragma omp simd
  for (int64_t i = 0; i < columns; ++i) {
    if (variances[i] * input.rows == INFINITY) variances[i] = INFINITY;  // PyTorch keeps the sum of squares in float32.
    norm.inverse_deviation[i] = 1 / std::sqrt(variances[i] + float(eps));
  }
  const float taken = momentum, kept = 1 - momentum, taken_unbiased = momentum * unbiased;
  for (int64_t at = 0; at < columns; at += kLanes) {
    const First lanes(columns - at);
    const Vec mean = lanes.load(norm.mean + at);
    const Vec scale = lanes.load(norm.inverse_deviation + at) * (norm.weight ? lanes.load(norm.weight + at) : splat(1));
    lanes.store(norm.affine + at, scale);
    lanes.store(norm.affine + columns + at, (norm.bias ? lanes.load(norm.bias + at) : Vec{}) - mean * scale);
    if (float* running = norm.running_mean) lanes.store(running + at, taken * mean + kept * lanes.load(running + at));
    if (float* running = norm.running_variance) {
      lanes.store(running + at, taken_unbiased * lanes.load(&variances[at]) + kept * lanes.load(running + at));
    }
  }
}

void batch_norm(const Matrix& input, const Matrix& residual, const Normalisation& norm, double momentum, double eps,
                Activation activation, const Matrix& output) {
  find_statistics(input, norm, momentum, eps);
  latest_first(input, [=, affine = norm.affine](Range range) {
    const float low = activation.low, high = activation.high, slope = activation.slope;
    const Ints leaks = splat(slope) != 0;
    const Matrix from = input, added = residual, to = output;  // Locals, which no store can change.
    each_vector(range, from.columns, [&](Range rows, int64_t at, First lanes) {
      const Vec scale = lanes.load(affine + at), shift = lanes.load(affine + from.columns + at);
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        Vec value = lanes.load(from.row(row) + at) * scale + shift;
        if (added.data) value += lanes.load(added.row(row) + at);
        const Vec below = leaks ? value * slope : splat(low);
        lanes.store(to.row(row) + at, value < low ? below : value > high ? splat(high) : value);
      }
    });
  });
}

// The gradient before the activation.
struct Passed {
  Matrix gradient, input;
  const float* affine;
  Activation activation;

  // Calls `body(row, the input, that gradient)`.
  template <typename Body>
  OPWEAVE_INLINE void each(Range rows, int64_t at, First lanes, Body body) const {
    const Vec scale = lanes.load(affine + at), shift = lanes.load(affine + input.columns + at);
    const Ints leaks = splat(activation.slope) != 0;
    // As in PyTorch, a NaN counts as below the limit for leaky_relu and hardtanh, but not for relu.
    const Ints stops_nan = leaks | (splat(activation.high) == activation.high);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const Vec x = lanes.load(input.row(row) + at), after = lanes.load(gradient.row(row) + at),
                value = x * scale + shift;
      const Vec below = leaks ? after * activation.slope : Vec{};
      const Ints is_below = (value <= activation.low) | (stops_nan & (value != value));
      body(row, x, is_below ? below : value >= activation.high ? Vec{} : after);
    }
  }
};

void batch_norm_backward(const Matrix& gradient, const Matrix& input, const Normalisation& norm, Activation activation,
                         const Matrix& of_input, float* of_weight, float* of_bias) {
  const int64_t columns = input.columns, pitch = whole_vectors(columns);
  const Passed shared{gradient, input, norm.affine, activation};
  const float* means = norm.mean;
  const auto totals = sum_column_pairs(input, [&](Range range, float* sums, float* products) {
    const Passed passed = shared;
    each_vector(range, columns, [&](Range rows, int64_t at, First lanes) {
      const Vec mean = lanes.load(means + at);
      Vec sum{}, product{};
      passed.each(rows, at, lanes, [&](int64_t, Vec x, Vec before) {
        sum += before;
        product += before * (x - mean);
      });
      store(sums + at, load(sums + at) + sum);
      store(products + at, load(products + at) + product);
    });
  });
#pragma omp simd
  for (int64_t i = 0; i < columns; ++i) {
    of_bias[i] = totals[i];
    of_weight[i] = totals[pitch + i] * norm.inverse_deviation[i];
  }
  if (!of_input.data) return;
  latest_first(input, [&](Range range) {
    const Passed passed = shared;
    const Matrix to = of_input;
    const float share = 1.0 / input.rows, *inverse_deviations = norm.inverse_deviation;
    each_vector(range, columns, [&](Range rows, int64_t at, First lanes) {
      const Vec mean = lanes.load(means + at), scale = lanes.load(passed.affine + at);
      const Vec offset = lanes.load(of_bias + at) * share;
      const Vec tilt = lanes.load(of_weight + at) * lanes.load(inverse_deviations + at) * share;
      passed.each(rows, at, lanes, [&](int64_t row, Vec x, Vec before) {
        lanes.store(to.row(row) + at, (before - offset - (x - mean) * tilt) * scale);
      });
    });
  });
}

}  // namespace opweave
