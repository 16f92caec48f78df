// Shares a generated loop among threads, steps through its outer dimensions, and finishes its totals.
#pragma once

#include <bit>
#include <numeric>

#include "../parallel.h"
#include "kernels.h"
#include "simd.h"

namespace opweave {

constexpr int64_t kColumnsTogether = 64, kRowsForFairShares = 8, kScratchPadding = 16;
constexpr int64_t kWeightWorthAThread = 16384;

struct LoopScratch;
struct LoopTotals;

struct Rejection {
  bool has_happened = false;
  int64_t index = 0;
};

struct Share {
  int64_t first_row, end_row, first_column, end_column;
};

inline int64_t rows_of(const LoopNest& nest) {
  return std::reduce(nest.sizes.begin(), nest.sizes.end() - 1, int64_t{1}, std::multiplies());
}

// Its totals go to `sums`.
inline Rejection run_share(const LoopNest& nest, char* const* firsts, const Share& share, double* sums) {
  const int64_t rank = nest.sizes.size(), tensors = nest.strides.size() / rank, height = nest.sizes[rank - 2];
  const int64_t columns = share.end_column - share.first_column;
  const int64_t* inner = &nest.strides[(rank - 2) * tensors];
  float* kept = nest.scratch_rows ? scratch<LoopScratch>(2 * nest.scratch_rows * (columns + kScratchPadding)) : nullptr;
  char *starts[kMostLoopTensors], *data[kMostLoopTensors];
  std::copy_n(firsts, tensors, starts);
  for (const auto& total : nest.totals) {
    starts[total.slot] = reinterpret_cast<char*>(sums);
    sums = std::fill_n(sums, whole_vectors(total.count), 0.0);
  }
  Rejection rejection;
  for (int64_t row = share.first_row; row < share.end_row && !rejection.has_happened;) {
    for (int64_t i = 0; i < tensors; ++i) data[i] = starts[i] + share.first_column * inner[tensors + i];
    for (int64_t dim = rank - 2, rest = row; rest > 0; rest /= nest.sizes[dim--]) {
      for (int64_t i = 0; i < tensors; ++i) data[i] += rest % nest.sizes[dim] * nest.strides[dim * tensors + i];
    }
    const int64_t rows = std::min(share.end_row - row, height - row % height);
    rejection.has_happened = nest.code(data, inner, nest.numbers.data(), rows, columns, kept, &rejection.index);
    row += rows;
  }
  return rejection;
}

inline uint16_t as_bfloat16(float value) {
  const uint32_t bits = std::bit_cast<uint32_t>(value);
  return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline void write_totals(const LoopNest::Total& total, const double* sums, char* target) {
  if (total.type == TotalType::kFloat) std::copy_n(sums, total.count, reinterpret_cast<float*>(target));
  if (total.type == TotalType::kDouble) std::copy_n(sums, total.count, reinterpret_cast<double*>(target));
  if (total.type == TotalType::kBfloat16) {
    std::transform(sums, sums + total.count, reinterpret_cast<uint16_t*>(target), as_bfloat16);
  }
}

int64_t totals_pitch(const LoopNest& nest) {
  int64_t pitch = 0;
  for (const auto& total : nest.totals) pitch += whole_vectors(total.count);
  return pitch;
}

void finish_totals(const LoopNest& nest, char* const* data, double* sums, int64_t parts) {
  const int64_t pitch = totals_pitch(nest);
  for (int64_t part = 1; part < parts; ++part) {
#pragma omp simd
    for (int64_t i = 0; i < pitch; ++i) sums[i] += sums[part * pitch + i];
  }
  for (const auto& total : nest.totals) {
    write_totals(total, std::exchange(sums, sums + whole_vectors(total.count)), data[total.slot]);
  }
}

void run_loop_part(const LoopNest& nest, char* const* data, int64_t begin, int64_t end, double* sums) {
  run_share(nest, data, rows_of(nest) == 1 ? Share{0, 1, begin, end} : Share{begin, end, 0, nest.sizes.back()}, sums);
}

std::optional<int64_t> run_loop(const LoopNest& nest, char* const* data) {
  const int64_t rows = rows_of(nest), columns = nest.sizes.back(), pitch = totals_pitch(nest);
  const int64_t worth = rows * columns * nest.weight / kWeightWorthAThread;
  const int64_t threads = worth < 2 ? 1 : std::min<int64_t>(worth, thread_count());
  const int64_t stretches = ceil_div(columns, kColumnsTogether);
  const bool by_rows = nest.needs_whole_rows || rows >= std::min(kRowsForFairShares * threads, stretches);
  const int64_t parts = std::min(threads, by_rows ? rows : stretches);
  double* sums = pitch ? reinterpret_cast<double*>(scratch<LoopTotals>(2 * parts * pitch)) : nullptr;
  if (parts == 1) {
    if (const Rejection own = run_share(nest, data, {0, rows, 0, columns}, sums); own.has_happened) return own.index;
  } else {
    std::vector<Rejection> rejections(parts);
    in_parts(parts, [&](int64_t part) {
      auto border = [&](int64_t at) { return std::min(stretches * at / parts * kColumnsTogether, columns); };
      const Share some_rows{rows * part / parts, rows * (part + 1) / parts, 0, columns};
      const Share some_columns{0, rows, border(part), border(part + 1)};
      rejections[part] = run_share(nest, data, by_rows ? some_rows : some_columns, sums + part * pitch);
    });
    for (const Rejection& own : rejections) {
      if (own.has_happened) return own.index;
    }
  }
  finish_totals(nest, data, sums, parts);
  return {};
}

}  // namespace opweave
