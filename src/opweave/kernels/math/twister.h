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
  for (int i = 0; i < kBack; ++i) state[i] = next(state[i], state[i + 1], state[i + kMiddleWord]);
  for (int i = kBack; i < kStateWords - 1; ++i) state[i] = next(state[i], state[i + 1], state[i - kBack]);
  state[kStateWords - 1] = next(state[kStateWords - 1], state[0], state[kMiddleWord - 1]);
}

inline void draw_words(uint32_t* state, int& unread, uint32_t* words, int count) {
  while (count > 0) {
    if (unread == 0) twist(state), unread = kStateWords;
    const int taken = std::min(count, unread);
    const uint32_t* from = state + kStateWords - unread;
#pragma omp simd
    for (int i = 0; i < taken; ++i) {
      uint32_t word = from[i] ^ from[i] >> 11;
      word ^= word << 7 & 0x9d2c5680u;
      word ^= word << 15 & 0xefc60000u;
      words[i] = word ^ word >> 18;
    }
    unread -= taken, words += taken, count -= taken;
  }
}

// Each value takes two words, whose last 53 bits are a fraction.
void draw_bernoulli(uint32_t* state, int& unread, double probability, float* values, int64_t count) {
  const uint64_t limit = std::ceil(std::ldexp(probability, 53));
  const uint32_t high_limit = limit >> 32, low_limit = limit;
  uint32_t words[2 * kStateWords];
  for (int64_t first = 0; first < count; first += kStateWords) {
    const int taken = std::min<int64_t>(count - first, kStateWords);
    draw_words(state, unread, words, 2 * taken);
#pragma omp simd
    for (int i = 0; i < taken; ++i) {
      const uint32_t high = words[2 * i] & 0x1fffff, low = words[2 * i + 1];
      values[first + i] = (high < high_limit) | ((high == high_limit) & (low < low_limit));
    }
  }
}

}  // namespace opweave
