// Products with few terms or few rows, as in LoRA and with small batches. Packing would cost as much as their
// arithmetic, so they go along the rows of the right-hand side where it lies, a few of those at a time.
#pragma once

#include "blocks.h"

namespace opweave::OPWEAVE_PRECISION {

constexpr int kThinRows = 4, kThinVectors = kRegisters == 32 ? 4 : 3;
constexpr int64_t kMostThinTerms = 16, kMostThinRows = 12, kThinColumnsTogether = 128 * kLanes;

struct ThinRight;

inline bool is_thin(const Matrix& left, const Matrix& right) {
  const bool is_wide = right.columns >= 2 * kThinVectors * kLanes;
  return is_wide && (right.rows <= kMostThinTerms || (left.rows <= kMostThinRows && right.column_stride == 1));
}

// result = start + left * right, for up to `kThinRows` rows and `kMostThinTerms` terms. `start` may have no data.
__attribute__((noinline)) inline void sweep_columns(const Matrix& left, const Matrix right, const Matrix start,
                                                    const Matrix result) {
  Real terms[kMostThinTerms][kThinRows];
  for (int r = 0; r < kThinRows; ++r) {
    const Real* row = left.row(std::min<int64_t>(r, left.rows - 1));
    for (int64_t term = 0; term < right.rows; ++term) terms[term][r] = row[term * left.column_stride];
  }
  auto tile = [&]<int Vectors>(int64_t at, First lanes) __attribute__((always_inline)) {
    Vec totals[kThinRows][Vectors] = {};
    for (int64_t term = 0; term < right.rows; ++term) {
      Vec factors[Vectors];
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) factors[v] = in_register(lanes.load(right.row(term) + at + v * kLanes));
#pragma GCC unroll 4
      for (int r = 0; r < kThinRows; ++r) {
#pragma GCC unroll 4
        for (int v = 0; v < Vectors; ++v) totals[r][v] = multiply_add(splat(terms[term][r]), factors[v], totals[r][v]);
      }
    }
#pragma GCC unroll 4
    for (int r = 0; r < kThinRows; ++r) {
      if (r >= result.rows) break;
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) {
        if (start.data) totals[r][v] += lanes.load(start.row(r) + at + v * kLanes);
        lanes.store(result.row(r) + at + v * kLanes, totals[r][v]);
      }
    }
  };
  int64_t at = 0;
  for (; at + kThinVectors * kLanes <= result.columns; at += kThinVectors * kLanes) {
    tile.template operator()<kThinVectors>(at, First(kLanes));
  }
  for (; at < result.columns; at += kLanes) tile.template operator()<1>(at, First(result.columns - at));
}

// `right` is row-major.
inline void sweep_rows(const Matrix& left, const Matrix& right, const Matrix& start, const Matrix& result) {
  const int64_t parts = ceil_div(right.rows, kMostThinTerms);
  for (int64_t part = 0; part < parts; ++part) {
    const Range terms = part_of({0, right.rows}, part, parts);
    for (int64_t row = 0; row < left.rows; row += kThinRows) {
      const Range rows{row, std::min(row + kThinRows, left.rows)};
      const Matrix before = part ? rows_in(result, rows) : start.data ? rows_in(start, rows) : Matrix{};
      sweep_columns(columns_in(rows_in(left, rows), terms), rows_in(right, terms), before, rows_in(result, rows));
    }
  }
}

inline void multiply_thin(const Matrix& left, const Matrix& right, const Real* bias, const Matrix& result, bool adds) {
  const Matrix start = adds ? result : Matrix{const_cast<Real*>(bias), result.rows, result.columns, 0, 1};
  const int threads = threads_for(left.rows * right.rows * right.columns);
  const bool by_rows = left.rows >= 4 * kThinRows * threads;  // Parts of rows would prefetch each other's results.
  in_parts(threads, [&](int64_t part) {
    Range rows{0, left.rows}, all_columns{0, right.columns};
    if (by_rows) rows = part_of(rows, part, threads, kThinRows);
    if (!by_rows) all_columns = part_of(all_columns, part, threads, kPanelColumns);
    for (const Range columns : blocks_of(all_columns, kThinColumnsTogether)) {
      Matrix own = columns_in(right, columns);
      if (own.column_stride != 1) {
        const int64_t pitch = whole_vectors(own.columns) + kLanes;
        const Matrix copy{scratch<ThinRight>(own.rows * pitch), own.rows, own.columns, pitch, 1};
        copy_transposed(std::exchange(own, copy).transposed(), copy);
      }
      auto share = [&](const Matrix& whole) { return whole.data ? columns_in(rows_in(whole, rows), columns) : whole; };
      sweep_rows(rows_in(left, rows), own, share(start), share(result));
    }
  });
}

}  // namespace opweave::OPWEAVE_PRECISION
