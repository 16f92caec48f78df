// exp, tanh and their kin on vectors, over the whole range of float32.
#pragma once

#include "simd.h"

namespace opweave {

OPWEAVE_INLINE Vec magnitude(Vec x) { return Vec(Ints(x) & 0x7fffffff); }
OPWEAVE_INLINE Vec with_sign_of(Vec x, Vec positive) { return Vec(Ints(positive) | (Ints(x) & ~0x7fffffff)); }
OPWEAVE_INLINE Vec two_to_the(Ints power) { return Vec((power + 127) << 23); }

// e^x = 2^power * (1 + rest). Seven terms of Taylor's series leave 5e-9 within half of ln 2.
OPWEAVE_INLINE Vec reduced_exp(Vec x, Ints& power) {
  const float rounder = 3 << 22, ln2_high = 0.693359375f, ln2_low = 0.6931471805599453 - 0.693359375;
  const Vec shifted = x * 1.44269504f + rounder, whole = shifted - rounder;
  power = Ints(shifted) - Ints(splat(rounder));
  const Vec r = x - whole * ln2_high - whole * ln2_low;
  const Vec tail = (((r * (1.f / 5040) + 1.f / 720) * r + 1.f / 120) * r + 1.f / 24) * r + 1.f / 6;
  return (tail * r + 0.5f) * r * r + r;
}

OPWEAVE_INLINE Vec exp(Vec x) {
  const Ints vanishes = x < -104.f;  // Left out, because underflow is slow and masked scores are common.
  Ints power;
  const Vec rest = reduced_exp(vanishes ? Vec{} : x > 89.f ? splat(89) : x, power);
  return vanishes ? Vec{} : (rest + 1) * two_to_the(power >> 1) * two_to_the(power - (power >> 1));
}

// For x up to about 0. What would be a subnormal number is 0.
OPWEAVE_INLINE Vec exp_of_negative(Vec x) {
  const Ints vanishes = x < -87.f;
  Ints power;
  const Vec rest = reduced_exp(vanishes ? Vec{} : x, power), scale = two_to_the(power);
  return vanishes ? Vec{} : rest * scale + scale;
}

OPWEAVE_INLINE Vec sigmoid(Vec x) { return 1 / (1 + exp(-x)); }

OPWEAVE_INLINE Vec tanh(Vec x) {
  Ints power;
  const Vec size = magnitude(x), rest = reduced_exp(size > 10.f ? splat(20) : 2 * size, power);
  const Vec scale = two_to_the(power), less_one = scale * rest + (scale - 1);
  return with_sign_of(x, size > 10.f ? splat(1) : less_one / (less_one + 2));
}

// The standard normal distribution, by Abramowitz and Stegun's formula 7.1.26. Its error of 1e-7 is absolute, which
// suits GELU.
struct Normal {
  OPWEAVE_INLINE explicit Normal(Vec x) {
    const Vec bell = exp_of_negative(x * x * -0.5f), t = 1 / (1 + 0.3275911f * 0.70710678f * magnitude(x));
    const Vec series = (((1.061405429f * t - 1.453152027f) * t + 1.421413741f) * t - 0.284496736f) * t + 0.254829592f;
    const Vec tail = 0.5f * series * t * bell;
    density = bell * 0.39894228f;
    below = x < 0 ? tail : 1 - tail;
  }

  Vec density, below;
};

}  // namespace opweave
