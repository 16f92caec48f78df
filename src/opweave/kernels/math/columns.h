// Passes over a matrix whose columns are channels, and sums down those columns.
#pragma once

#include "blocks.h"

namespace opweave::OPWEAVE_PRECISION {

constexpr int64_t kRowsPerSum = 256;  // Summed in their own type; these sums are then added in float64.
constexpr int64_t kRowsAtOnce = 4;

inline int parts_for(const Matrix& matrix) {
  return std::min<int64_t>(threads_for(matrix.rows * matrix.columns * 16), matrix.rows);
}

// Calls `body(rows, column, lanes)` through `range`, in nearly the order of memory.
template <typename Body>
OPWEAVE_INLINE void each_vector(Range range, int64_t columns, Body body) {
  for (int64_t row = range.begin; row < range.end; row += kRowsAtOnce) {
    const Range rows{row, std::min(row + kRowsAtOnce, range.end)};
    for (int64_t column = 0; column < columns; column += kLanes) body(rows, column, First(columns - column));
  }
}

// A second pass starts with the rows that the first left in the cache.
template <typename Body>
void latest_first(const Matrix& matrix, Body body) {
  const int parts = parts_for(matrix);
  const int64_t rows_together = ceil_div(32 << 10, matrix.columns);
  in_parts(parts, [&](int64_t part) {
    const Range own = part_of({0, matrix.rows}, part, parts);
    for (int64_t end = own.end; end > own.begin; end -= rows_together)
      body(Range{std::max(end - rows_together, own.begin), end});
  });
}

struct ColumnSums;

// `add(rows, first, second)` adds to two zeroed rows of Reals; `carry` adds those to `Totals` rows of doubles.
template <int Totals, typename Add, typename Carry>
std::vector<double> sum_columns(const Matrix& matrix, Add add, Carry carry) {
  const int64_t parts = parts_for(matrix), pitch = whole_vectors(matrix.columns);
  std::vector<double> totals(parts * Totals * pitch);
  in_parts(parts, [&](int64_t part) {
    const Range own = part_of({0, matrix.rows}, part, parts);
    Real* sums = scratch<ColumnSums>(2 * pitch);
    for (int64_t row = own.begin; row < own.end; row += kRowsPerSum) {
      const Range rows{row, std::min(row + kRowsPerSum, own.end)};
      std::fill_n(sums, 2 * pitch, Real(0));
      add(rows, sums, sums + pitch);
      carry(rows, sums, sums + pitch, &totals[part * Totals * pitch]);
    }
  });
  for (int64_t part = 1; part < parts; ++part) {
#pragma omp simd
    for (int64_t i = 0; i < Totals * pitch; ++i) totals[i] += totals[part * Totals * pitch + i];
  }
  return totals;
}

// The totals of the first rows that `add` adds to, and a whole number of vectors later those of the second.
template <typename Add>
std::vector<double> sum_column_pairs(const Matrix& matrix, Add add) {
  const int64_t count = 2 * whole_vectors(matrix.columns);
  return sum_columns<2>(matrix, add, [count](Range, const Real* sums, const Real*, double* totals) {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) totals[i] += sums[i];
  });
}

inline std::vector<double> column_sums(const Matrix& matrix) {
  return sum_column_pairs(matrix, [=](Range range, Real* sums, Real*) {
    const Matrix from = matrix;
    each_vector(range, from.columns, [&](Range rows, int64_t at, First lanes) {
      Vec sum{};
      for (int64_t row = rows.begin; row < rows.end; ++row) sum += lanes.load(from.row(row) + at);
      store(sums + at, load(sums + at) + sum);
    });
  });
}

void sum_rows(const Matrix& matrix, Real* sums) { std::copy_n(column_sums(matrix).begin(), matrix.columns, sums); }

}  // namespace opweave::OPWEAVE_PRECISION
