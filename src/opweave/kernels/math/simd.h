// Vectors as wide as the processor's, through the compiler's own extension. No load or store passes a given end.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "kernels.h"

#ifndef OPWEAVE_PRECISION
#define OPWEAVE_PRECISION inline f32  // The namespace that says what a `Real` is.
#endif

#define OPWEAVE_INLINE inline __attribute__((always_inline))

namespace opweave::OPWEAVE_PRECISION {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kVectorBytes = 16, kRegisters = 32;
#else
constexpr int kVectorBytes = 16, kRegisters = 16;
#endif

constexpr int kLanes = kVectorBytes / sizeof(Real);

using Int = std::conditional_t<sizeof(Real) == 4, int32_t, int64_t>;
typedef Real Vec __attribute__((vector_size(kVectorBytes)));
typedef Int Ints __attribute__((vector_size(kVectorBytes)));
typedef Real LooseVec __attribute__((vector_size(kVectorBytes), aligned(sizeof(Real))));

// The instructions that the compiler's extension has no words for.
#if defined(__AVX512F__)
OPWEAVE_INLINE __m512 fused(__m512 a, __m512 b, __m512 sum) { return _mm512_fmadd_ps(a, b, sum); }
OPWEAVE_INLINE __m512d fused(__m512d a, __m512d b, __m512d sum) { return _mm512_fmadd_pd(a, b, sum); }
OPWEAVE_INLINE __m512 load_masked(const float* from, unsigned mask) { return _mm512_maskz_loadu_ps(mask, from); }
OPWEAVE_INLINE __m512d load_masked(const double* from, unsigned mask) { return _mm512_maskz_loadu_pd(mask, from); }
OPWEAVE_INLINE void store_masked(float* to, unsigned mask, __m512 value) { _mm512_mask_storeu_ps(to, mask, value); }
OPWEAVE_INLINE void store_masked(double* to, unsigned mask, __m512d value) { _mm512_mask_storeu_pd(to, mask, value); }
#elif defined(__AVX2__) && defined(__FMA__)
OPWEAVE_INLINE __m256 fused(__m256 a, __m256 b, __m256 sum) { return _mm256_fmadd_ps(a, b, sum); }
OPWEAVE_INLINE __m256d fused(__m256d a, __m256d b, __m256d sum) { return _mm256_fmadd_pd(a, b, sum); }
#endif
#if defined(__AVX2__)
OPWEAVE_INLINE __m256 load_masked(const float* from, __m256i mask) { return _mm256_maskload_ps(from, mask); }
OPWEAVE_INLINE __m256d load_masked(const double* from, __m256i mask) { return _mm256_maskload_pd(from, mask); }
#endif

constexpr int64_t ceil_div(int64_t count, int64_t unit) { return (count + unit - 1) / unit; }
constexpr int64_t whole_vectors(int64_t count) { return ceil_div(count, kLanes) * kLanes; }

OPWEAVE_INLINE Vec splat(Real value) { return value - Vec{}; }
OPWEAVE_INLINE Vec load(const Real* from) { return *reinterpret_cast<const LooseVec*>(from); }
OPWEAVE_INLINE void store(Real* to, Vec value) { *reinterpret_cast<LooseVec*>(to) = value; }

// Left to itself, a compiler may fuse only some of a loop's sums, and equal terms would then give unequal results.
OPWEAVE_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) {
#if defined(__AVX512F__) || (defined(__AVX2__) && defined(__FMA__))
  return fused(a, b, sum);
#else
  return a * b + sum;
#endif
}

// Otherwise g++ may load a vector again for each instruction that uses it.
OPWEAVE_INLINE Vec in_register(Vec value) {
#ifdef __AVX2__
  asm("" : "+v"(value));
#endif
  return value;
}

template <int... Lane>
constexpr Ints lane_numbers(std::integer_sequence<int, Lane...>) {
  return Ints{Lane...};
}
constexpr auto kEveryLane = std::make_integer_sequence<int, kLanes>();

// The first `count` lanes, which may be none or more than there are. The others load as zero.
class First {
 public:
  OPWEAVE_INLINE explicit First(int64_t count) : count_(std::clamp<int64_t>(count, 0, kLanes)) {}
  OPWEAVE_INLINE Ints lanes() const { return lane_numbers(kEveryLane) < count_; }
#if defined(__AVX512F__)
  OPWEAVE_INLINE Vec load(const Real* from) const { return load_masked(from, (1u << count_) - 1); }
  OPWEAVE_INLINE void store(Real* to, Vec value) const { store_masked(to, (1u << count_) - 1, value); }
#else
  OPWEAVE_INLINE Vec load(const Real* from) const {
    if (count_ == kLanes) return *reinterpret_cast<const LooseVec*>(from);
#if defined(__AVX2__)
    return load_masked(from, __m256i(lanes()));  // Its counterpart for stores is slow on AMD's processors.
#else
    Vec value{};
    for (int lane = 0; lane < count_; ++lane) value[lane] = from[lane];
    return value;
#endif
  }
  OPWEAVE_INLINE void store(Real* to, Vec value) const {
    if (count_ == kLanes) {
      *reinterpret_cast<LooseVec*>(to) = value;
      return;
    }
    for (int lane = 0; lane < count_; ++lane) to[lane] = value[lane];
  }
#endif

 private:
  Int count_;
};

template <typename Body>
OPWEAVE_INLINE void along_row(int64_t columns, Body body) {
  int64_t at = 0;
  for (; at + kLanes <= columns; at += kLanes) body(at, First(kLanes));
  if (at < columns) body(at, First(columns - at));
}

// The lanes of `b` are numbered after those of `a`.
template <int... Source>
OPWEAVE_INLINE Vec shuffled(Vec a, Vec b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Source...);
#else
  return __builtin_shuffle(a, b, Ints{Source...});
#endif
}

// Alternates items of `Size` lanes from the lower or upper halves of the stretches of `Span` lanes in `a` and `b`.
template <int Size, int Span, bool Upper, int... Lane>
OPWEAVE_INLINE Vec zipped(Vec a, Vec b, std::integer_sequence<int, Lane...>) {
  constexpr auto source = [](int lane) {
    const int item = lane % Span / Size;
    return item % 2 * kLanes + lane / Span * Span + (Upper ? Span / 2 : 0) + item / 2 * Size + lane % Size;
  };
  return shuffled<source(Lane)...>(a, b);
}

// Transposes each square of `Span` lanes and rows, whose items are squares of `Size`.
template <int Size, int Span>
OPWEAVE_INLINE void transpose_items(Vec (&rows)[kLanes]) {
#pragma GCC unroll 4
  for (int round = Size; round < Span; round *= 2) {
    Vec next[kLanes];
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) {
      const int item = i % Span / Size, first = i / Span * Span + item / 2 * Size + i % Size;
      const Vec a = rows[first], b = rows[first + Span / 2];
      next[i] = item % 2 ? zipped<Size, Span, true>(a, b, kEveryLane) : zipped<Size, Span, false>(a, b, kEveryLane);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) rows[i] = next[i];
  }
}

// First within squares of 16 bytes and then among those, since a shuffle across them is slow on x86.
OPWEAVE_INLINE void transpose(Vec (&rows)[kLanes]) {
  constexpr int kSquare = 16 / sizeof(Real);
  transpose_items<1, kSquare>(rows);
  transpose_items<kSquare, kLanes>(rows);
}

// Every lane of the result combines all lanes.
template <typename Combine>
OPWEAVE_INLINE Vec across_lanes(Vec value, Combine combine) {
#pragma GCC unroll 4
  for (int round = 1; round < kLanes; round *= 2) {
    value =
        combine(zipped<1, kLanes, false>(value, value, kEveryLane), zipped<1, kLanes, true>(value, value, kEveryLane));
  }
  return value;
}

OPWEAVE_INLINE Vec sum_of_lanes(Vec value) {
  return across_lanes(value, [](Vec a, Vec b) { return a + b; });
}

// Memory that a thread keeps between calls, aligned for vectors. Each `Purpose` has its own.
template <typename Purpose>
Real* scratch(int64_t count) {
  struct Block {
    Vec* data = nullptr;
    int64_t vectors = 0;
    ~Block() { delete[] data; }
  };
  static thread_local Block block;
  if (const int64_t vectors = ceil_div(count, kLanes); vectors > block.vectors) {
    delete[] std::exchange(block.data, new Vec[vectors]);
    block.vectors = vectors;
  }
  return reinterpret_cast<Real*>(block.data);
}

}  // namespace opweave::OPWEAVE_PRECISION
