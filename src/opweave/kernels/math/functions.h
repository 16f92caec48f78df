// exp, tanh and their kin on vectors, over the whole range of a `Real`.
#pragma once

#include <limits>
#include <numbers>

#include "simd.h"

namespace opweave::OPWEAVE_PRECISION {

constexpr bool kIsSingle = sizeof(Real) == 4;
constexpr Int kFractionBits = std::numeric_limits<Real>::digits - 1,
              kBias = std::numeric_limits<Real>::max_exponent - 1;
constexpr Int kAllButSign = std::numeric_limits<Int>::max();
// Arguments of exp below which it is 0 or subnormal, and above which it is infinite; and of tanh above which it is 1.
constexpr Real kVanishing = kIsSingle ? -104 : -746, kSubnormal = kIsSingle ? -87 : -708;
constexpr Real kOverflowing = kIsSingle ? 89 : 710, kSaturating = kIsSingle ? 10 : 20;

OPWEAVE_INLINE Vec magnitude(Vec x) { return Vec(Ints(x) & kAllButSign); }
OPWEAVE_INLINE Vec with_sign_of(Vec x, Vec positive) { return Vec(Ints(positive) | (Ints(x) & ~kAllButSign)); }
OPWEAVE_INLINE Vec two_to_the(Ints power) { return Vec((power + kBias) << kFractionBits); }

constexpr double factorial(int count) { return count ? count * factorial(count - 1) : 1; }

// 1 / First! + r / (First + 1)! + ... Within half of ln 2, the terms after these add less than a rounding.
template <int First>
OPWEAVE_INLINE Vec series_from(Vec r) {
  constexpr Real kFactor = 1 / factorial(First);
  if constexpr (First == (kIsSingle ? 7 : 13)) {
    return splat(kFactor);
  } else {
    return series_from<First + 1>(r) * r + kFactor;
  }
}

// e^x = 2^power * (1 + rest).
OPWEAVE_INLINE Vec reduced_exp(Vec x, Ints& power) {
  constexpr Real kRounder = Int{3} << (kFractionBits - 1), kHighOfLn2 = 0.693359375, kLowOfLn2 = -2.1219444005469058e-4;
  const Vec shifted = x * std::numbers::log2e_v<Real> + kRounder, whole = shifted - kRounder;
  power = Ints(shifted) - Ints(splat(kRounder));
  const Vec r = x - whole * kHighOfLn2 - whole * kLowOfLn2;
  return series_from<2>(r) * r * r + r;
}

OPWEAVE_INLINE Vec exp(Vec x) {
  const Ints vanishes = x < kVanishing;  // Left out, because underflow is slow and masked scores are common.
  Ints power;
  const Vec rest = reduced_exp(vanishes ? Vec{} : x > kOverflowing ? splat(kOverflowing) : x, power);
  return vanishes ? Vec{} : (rest + 1) * two_to_the(power >> 1) * two_to_the(power - (power >> 1));
}

// For x up to about 0. What would be a subnormal number is 0.
OPWEAVE_INLINE Vec exp_of_negative(Vec x) {
  const Ints vanishes = x < kSubnormal;
  Ints power;
  const Vec rest = reduced_exp(vanishes ? Vec{} : x, power), scale = two_to_the(power);
  return vanishes ? Vec{} : rest * scale + scale;
}

OPWEAVE_INLINE Vec sigmoid(Vec x) { return 1 / (1 + exp(-x)); }

OPWEAVE_INLINE Vec tanh(Vec x) {
  Ints power;
  const Vec size = magnitude(x), rest = reduced_exp(2 * (size > kSaturating ? splat(kSaturating) : size), power);
  const Vec scale = two_to_the(power), less_one = scale * rest + (scale - 1);
  return with_sign_of(x, size > kSaturating ? splat(1) : less_one / (less_one + 2));
}

}  // namespace opweave::OPWEAVE_PRECISION
