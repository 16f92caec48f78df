// Shares a generated loop among threads, steps through its outer dimensions, and finishes its totals.
#pragma once

#include <bit>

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

// `starts` are the tensors' first elements.
inline Rejection run_share(const LoopNest& nest, char* const* starts, const Share& share) {
  const int64_t rank = nest.sizes.size(), tensors = nest.strides.size() / rank, height = nest.sizes[rank - 2];
  const int64_t columns = share.end_column - share.first_column;
  const int64_t* inner = &nest.strides[(rank - 2) * tensors];
  float* kept = nest.scratch_rows ? scratch<LoopScratch>(2 * nest.scratch_rows * (columns + kScratchPadding)) : nullptr;
  char* data[kMostLoopTensors];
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

std::optional<int64_t> run_loop(const LoopNest& nest, char* const* data) {
  const int64_t tensors = nest.strides.size() / nest.sizes.size(), columns = nest.sizes.back();
  int64_t rows = 1, pitch = 0;
  for (size_t dim = 0; dim + 1 < nest.sizes.size(); ++dim) rows *= nest.sizes[dim];
  for (const auto& total : nest.totals) pitch += whole_vectors(total.count);
  const int64_t worth = rows * columns * nest.weight / kWeightWorthAThread;
  const int64_t threads = worth < 2 ? 1 : std::min<int64_t>(worth, thread_count());
  const int64_t stretches = ceil_div(columns, kColumnsTogether);
  const bool by_rows = nest.needs_whole_rows || rows >= std::min(kRowsForFairShares * threads, stretches);
  const int64_t parts = std::min(threads, by_rows ? rows : stretches);
  double* sums = pitch ? reinterpret_cast<double*>(scratch<LoopTotals>(2 * parts * pitch)) : nullptr;

  auto run_part = [&](int64_t part) {
    char* starts[kMostLoopTensors];
    std::copy_n(data, tensors, starts);
    double* own = std::fill_n(sums + part * pitch, pitch, 0.0) - pitch;
    for (const auto& total : nest.totals) {
      starts[total.slot] = reinterpret_cast<char*>(std::exchange(own, own + whole_vectors(total.count)));
    }
    auto border = [&](int64_t at) { return std::min(stretches * at / parts * kColumnsTogether, columns); };
    if (by_rows) return run_share(nest, starts, {rows * part / parts, rows * (part + 1) / parts, 0, columns});
    return run_share(nest, starts, {0, rows, border(part), border(part + 1)});
  };
  if (parts == 1) {
    if (const Rejection own = run_part(0); own.has_happened) return own.index;
  } else {
    std::vector<Rejection> rejections(parts);
    in_parts(parts, [&](int64_t part) { rejections[part] = run_part(part); });
    for (const Rejection& own : rejections) {
      if (own.has_happened) return own.index;
    }
  }
  for (int64_t part = 1; part < parts; ++part) {
#pragma omp simd
    for (int64_t i = 0; i < pitch; ++i) sums[i] += sums[part * pitch + i];
  }
  for (const auto& total : nest.totals) {
    write_totals(total, std::exchange(sums, sums + whole_vectors(total.count)), data[total.slot]);
  }
  return {};
}

}  // namespace opweave
