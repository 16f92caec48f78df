// The transforms of Winograd's convolution: polynomials by their values at 0, +-2/3, +-3/2 and infinity.
// These points lose about two bits less than 0, +-1 and +-2, and their symmetry halves the work.
#pragma once

#include "simd.h"

namespace opweave {

constexpr int kPoints = 6;
constexpr double kNear = 2.0 / 3, kFar = 1.5;

constexpr float power_of(double base, int exponent) {
  double result = 1;
  while (exponent-- > 0) result *= base;
  return result;
}

// From a polynomial's `Terms` coefficients to its values.
template <int Terms>
struct Evaluate {
  static constexpr int kIn = Terms, kOut = kPoints;

  static OPWEAVE_INLINE void apply(const Vec* terms, Vec* values) {
    values[0] = terms[0];
    at_pair(kNear, terms, values + 1);
    at_pair(kFar, terms, values + 3);
    values[5] = terms[Terms - 1];
  }

  static OPWEAVE_INLINE void at_pair(double point, const Vec* terms, Vec* values) {
    const float square = point * point;
    Vec even = terms[0], odd = terms[1];
    if constexpr (Terms > 2) even += square * terms[2];
    if constexpr (Terms > 3) odd += square * terms[3];
    if constexpr (Terms > 4) even += square * square * terms[4];
    values[0] = even + float(point) * odd;
    values[1] = even - float(point) * odd;
  }
};

// The transpose of `Evaluate`.
template <int Terms>
struct Moments {
  static constexpr int kIn = kPoints, kOut = Terms;

  static OPWEAVE_INLINE void apply(const Vec* values, Vec* terms) {
    const Vec near[] = {values[1] + values[2], values[1] - values[2]}, far[] = {values[3] + values[4], values[3] - values[4]};
#pragma GCC unroll 5
    for (int i = 0; i < Terms; ++i) terms[i] = power_of(kNear, i) * near[i % 2] + power_of(kFar, i) * far[i % 2];
    terms[0] += values[0];
    terms[Terms - 1] += values[5];
  }
};

// Six neighbouring pixels, weighted by the coefficients of each point's Lagrange polynomial.
struct Lagrange {
  static constexpr int kIn = kPoints, kOut = kPoints;

  static OPWEAVE_INLINE void apply(const Vec* pixels, Vec* values) {
    constexpr float kSquares = kNear * kNear + kFar * kFar;
    values[0] = pixels[0] + pixels[4] - kSquares * pixels[2];
    at_pair(kNear, kFar, pixels, values + 1);
    at_pair(kFar, kNear, pixels, values + 3);
    values[5] = pixels[1] + pixels[5] - kSquares * pixels[3];
  }

  static OPWEAVE_INLINE void at_pair(double point, double other, const Vec* pixels, Vec* values) {
    const double scale = 0.5 / (point * point * (point * point - other * other));
    const float square = other * other;
    const Vec even = float(scale) * (pixels[4] - square * pixels[2]), odd = pixels[3] - square * pixels[1];
    values[0] = even + float(scale * point) * odd;
    values[1] = even - float(scale * point) * odd;
  }
};

// For the height of a 1-D convolution.
struct Unchanged {
  static constexpr int kIn = 1, kOut = 1;
  static OPWEAVE_INLINE void apply(const Vec* in, Vec* out) { out[0] = in[0]; }
};

// Along both axes of a tile, whose elements `read` and `write` number row by row.
template <typename Down, typename Across, typename Read, typename Write>
OPWEAVE_INLINE void transform(Read read, Write write) {
  Vec half[Across::kIn][Down::kOut];
#pragma GCC unroll 6
  for (int x = 0; x < Across::kIn; ++x) {
    Vec column[Down::kIn];
#pragma GCC unroll 6
    for (int y = 0; y < Down::kIn; ++y) column[y] = read(y * Across::kIn + x);
    Down::apply(column, half[x]);
  }
#pragma GCC unroll 6
  for (int y = 0; y < Down::kOut; ++y) {
    Vec row[Across::kIn], result[Across::kOut];
#pragma GCC unroll 6
    for (int x = 0; x < Across::kIn; ++x) row[x] = half[x][y];
    Across::apply(row, result);
#pragma GCC unroll 6
    for (int x = 0; x < Across::kOut; ++x) write(y * Across::kOut + x, result[x]);
  }
}

// From a tile's pixels to rows of whole vectors, one for each point and `pitch` apart.
template <typename Down, typename Across>
void spread(float* const* pixels, int64_t channels, float* values, int64_t pitch) {
  for (int64_t at = 0; at < channels; at += kLanes) {
    const First lanes(channels - at);
    float* next = values + at;
    transform<Down, Across>([&](int pixel) { return lanes.load(pixels[pixel] + at); },
                            [&](int, Vec value) { store(next, value), next += pitch; });
  }
}

// The other way. It adds a `bias` unless that is null, and what the pixels hold if it `accumulates`.
// Returns whether all results are finite.
template <typename Down, typename Across>
bool collect(const float* values, int64_t pitch, int64_t channels, const float* bias, bool accumulates, float* const* pixels) {
  Vec zeros{};
  for (int64_t at = 0; at < channels; at += kLanes) {
    const First lanes(channels - at);
    const Vec start = bias ? lanes.load(bias + at) : Vec{};
    Vec results[Down::kOut * Across::kOut];
    transform<Down, Across>([&](int point) { return load(values + point * pitch + at); },
                            [&](int pixel, Vec value) { results[pixel] = value; });
    Vec total{};
    for (int pixel = 0; pixel < Down::kOut * Across::kOut; ++pixel) {
      total += results[pixel];
      lanes.store(pixels[pixel] + at, results[pixel] + (accumulates ? lanes.load(pixels[pixel] + at) : start));
    }
    zeros += total * 0;
  }
  return sum_of_lanes(zeros)[0] == 0;
}

}  // namespace opweave
