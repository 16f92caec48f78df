// The Mersenne Twister MT19937 (Matsumoto and Nishimura, 1998), a whole state at a time so that it vectorises.
#pragma once

#include <algorithm>
#include <cmath>

#include "kernels.h"

namespace opweave {

constexpr int kStateWords = 624, kMiddleWord = 397;

inline void twist(uint32_t* state) {
  auto next = [](uint32_t own, uint32_t following, uint32_t far) {
    return far ^ ((own & 0x80000000u) | (following & 0x7fffffffu)) >> 1 ^ (-(following & 1) & 0x9908b0dfu);
  };
  constexpr int kBack = kStateWords - kMiddleWord;
#pragma omp simd safelen(64)
  for (int i = 0; i < kBack; ++i) state[i] = next(state[i], state[i + 1], state[i + kMiddleWord]);
#pragma omp simd safelen(64)
  for (int i = kBack; i < kStateWords - 1; ++i) state[i] = next(state[i], state[i + 1], state[i - kBack]);
  state[kStateWords - 1] = next(state[kStateWords - 1], state[0], state[kMiddleWord - 1]);
}

inline uint32_t tempered(uint32_t word) {
  word ^= word >> 11;
  word ^= word << 7 & 0x9d2c5680u;
  word ^= word << 15 & 0xefc60000u;
  return word ^ word >> 18;
}

// Each value takes two words, whose last 53 bits are a fraction. The first word nearly always decides.
template <typename T>
void draw_bernoulli(uint32_t* state, int& unread, double probability, T* values, int64_t count) {
  constexpr uint32_t kHighBits = 0x1fffff;
  const uint64_t limit = std::ceil(std::ldexp(probability, 53));
  const int32_t high_limit = limit >> 32;
  auto is_below = [&](uint32_t first, uint32_t second) {
    return (uint64_t{tempered(first) & kHighBits} << 32 | tempered(second)) < limit;
  };
  auto next_word = [&] {
    if (unread == 0) twist(state), unread = kStateWords;
    return state[kStateWords - unread--];
  };
  for (const T* end = values + count; values < end;) {
    const uint32_t first = next_word();  // This pair may lie in two states.
    *values++ = is_below(first, next_word());
    const int pairs = std::min<int64_t>(end - values, unread / 2);
    const uint32_t* words = state + kStateWords - unread;
    int32_t ties = 0;
#pragma omp simd reduction(| : ties)
    for (int i = 0; i < pairs; ++i) {
      const int32_t high = tempered(words[2 * i]) & kHighBits;
      values[i] = high < high_limit;
      ties |= high == high_limit;
    }
    for (int i = 0; ties && i < pairs; ++i) values[i] = is_below(words[2 * i], words[2 * i + 1]);
    values += pairs;
    unread -= 2 * pairs;
  }
}

template void draw_bernoulli(uint32_t*, int&, double, float*, int64_t);
template void draw_bernoulli(uint32_t*, int&, double, double*, int64_t);

}  // namespace opweave
