// Matrix products. Each takes the way that moves least for its shape.
#pragma once

#include "blocks.h"
#include "thin.h"

namespace opweave::OPWEAVE_PRECISION {

constexpr int64_t kRowsGathered = 2 * kRowsTogether;
constexpr int64_t kBytesOfCacheWay = 4096;
constexpr int64_t kMostRowsTurned = 64;

struct GatheredRows;
struct TurnedResult;
struct PartialResults;

// Terms at such a distance all compete for one or two sets of the first-level cache.
inline bool has_colliding_terms(const Matrix& left) {
  return left.row_stride == 1 && left.column_stride * sizeof(Real) % (kBytesOfCacheWay / 2) == 0;
}

// A row-major copy of at most `kRowsGathered` rows whose terms lie apart.
inline Matrix gathered(const Matrix& rows) {
  const int64_t pitch = whole_vectors(rows.columns) + kLanes;
  const Matrix copy{scratch<GatheredRows>(pitch * kRowsGathered), rows.rows, rows.columns, pitch, 1};
  copy_transposed(rows.transposed(), copy);
  return copy;
}

// Calls `body(rows of left, the same rows of the result, panels, whether the result has earlier terms)`.
template <typename Body>
void in_groups_of_rows(const Matrix& left, const Matrix& right, const Matrix& result, Body body) {
  in_shares(left.rows, 1, right.columns, right.rows, [&](Range rows, Range columns) {
    each_block(lines_of(right), columns, rows.size(), left.column_stride == 1 ? kMostLines : kMostStridedLines,
               [&](Range depths, std::span<const Panel> panels) {
                 for (int64_t first = rows.begin; first < rows.end; first += kRowsGathered) {
                   const Range own{first, std::min(first + kRowsGathered, rows.end)};
                   body(columns_in(rows_in(left, own), depths), rows_in(result, own), panels, depths.begin > 0);
                 }
               });
  });
}

inline void multiply_blocks(const Matrix& left, const Matrix& right, const Real* bias, const Matrix& result,
                            bool adds) {
  in_groups_of_rows(
      left, right, result, [&](Matrix rows, const Matrix& sums, std::span<const Panel> panels, bool has_terms) {
        if (has_colliding_terms(rows) && panels.size() > 2) rows = gathered(rows);
        const Run run{0, 0, rows.columns};
        multiply_range(rows, sums, {0, rows.rows}, panels, {{&run, 1}, rows.column_stride, bias, adds || has_terms});
      });
}

inline void add_to_rows(const Matrix& total, const Matrix& more) {
  for (int64_t row = 0; row < total.rows; ++row) {
    Real* sums = total.row(row);
    const Real* terms = more.row(row);
    along_row(total.columns,
              [&](int64_t at, First lanes) { lanes.store(sums + at, lanes.load(sums + at) + lanes.load(terms + at)); });
  }
}

// Computes the result's transpose, so that the few rows of `left` are packed and a large weight is read where it lies.
inline void multiply_turned(const Matrix& left, const Matrix& right, const Real* bias, const Matrix& result) {
  const int64_t pitch = whole_vectors(left.rows);
  const Matrix turned{scratch<TurnedResult>(right.columns * pitch), right.columns, left.rows, pitch, 1};
  multiply_blocks(right.transposed(), left.transposed(), nullptr, turned, false);
  copy_transposed(turned, result);
  if (bias) add_to_rows(result, {const_cast<Real*>(bias), result.rows, result.columns, 0, 1});
}

// Threads share the result, and each takes all terms of its part.
inline void multiply_all_terms(const Matrix& left, const Matrix& right, const Real* bias, const Matrix& result,
                               bool adds) {
  (is_thin(left, right) ? multiply_thin : multiply_blocks)(left, right, bias, result, adds);
}

// For a small result from many terms. Threads that shared its rows would each pack all of `right`.
inline void multiply_by_depths(const Matrix& left, const Matrix& right, const Real* bias, const Matrix& result,
                               bool adds, int parts) {
  const int64_t pitch = whole_vectors(result.columns), size = result.rows * pitch;
  Real* partial = scratch<PartialResults>((parts - 1) * size);
  auto result_of = [&](int64_t part) {
    return part ? Matrix{partial + (part - 1) * size, result.rows, result.columns, pitch, 1} : result;
  };
  in_parts(parts, [&](int64_t part) {
    const Range own = part_of({0, right.rows}, part, parts);
    multiply_all_terms(columns_in(left, own), rows_in(right, own), part ? nullptr : bias, result_of(part),
                       adds && !part);
  });
  for (int part = 1; part < parts; ++part) add_to_rows(result, result_of(part));
}

inline void multiply_into(const Matrix& left, const Matrix& right, const Real* bias, const Matrix& result, bool adds) {
  const int64_t rows = left.rows, depth = right.rows, columns = right.columns;
  const bool is_weight_large =
      right.column_stride != 1 && depth > kMostThinTerms && 4 * rows * (depth + columns) <= depth * columns;
  if (rows <= kMostRowsTurned && is_weight_large && left.column_stride == 1 && !adds) {
    return multiply_turned(left, right, bias, result);
  }
  const int threads = threads_for(rows * depth * columns);
  const int64_t side = is_thin(left, right) ? std::max(rows, kMostThinTerms) : std::max(rows, columns);
  if (threads > 1 && depth >= 2 * threads * side && rows * columns <= kBlockValues) {
    return multiply_by_depths(left, right, bias, result, adds, threads);
  }
  multiply_all_terms(left, right, bias, result, adds);
}

void multiply(const Matrix& left, const Matrix& right, const Real* bias, const Matrix& result) {
  multiply_into(left, right, bias, result, false);
}

void add_product(const Matrix& left, const Matrix& right, const Matrix& total) {
  multiply_into(left, right, nullptr, total, true);
}

void multiply_with(MicroKernel kernel, const Matrix& left, const Matrix& right, const Real* bias,
                   const Matrix& result) {
  in_groups_of_rows(
      left, right, result, [&](Matrix rows, const Matrix& sums, std::span<const Panel> panels, bool has_terms) {
        if (rows.column_stride != 1) rows = gathered(rows);
        const Range all{panels.front().first, panels.back().first + panels.back().columns};
        for (const Panel& panel : panels) {
          const Matrix own = columns_in(sums, {panel.first, panel.first + panel.columns});
          kernel(rows, {panel.data, rows.columns, panel.columns, panel.width(), 1}, own, has_terms);
        }
        if (bias && !has_terms)
          add_to_rows(columns_in(sums, all), {const_cast<Real*>(bias) + all.begin, sums.rows, all.size(), 0, 1});
      });
}

int64_t packed_size(int64_t rows, int64_t columns) { return rows * whole_vectors(columns); }

void pack_matrix(const Matrix& right, Real* packed) {
  const auto panels = panels_over(packed, right.rows, 0, right.columns);
  in_parallel(panels.size(), right.rows * kPanelColumns, [&](int64_t begin, int64_t end) {
    pack(lines_of(right), std::span(panels).subspan(begin, end - begin));
  });
}

void multiply_packed(const Matrix& left, const Real* packed, const Real* bias, const Matrix& result) {
  const auto panels = panels_over(const_cast<Real*>(packed), left.columns, 0, result.columns);
  const Run run{0, 0, left.columns};
  const int threads = threads_for(left.rows * left.columns * result.columns);
  in_parts(threads, [&](int64_t part) {
    const Range own = part_of({0, std::ssize(panels)}, part, threads);
    for (int64_t i = own.begin; i < own.end; ++i) {
      multiply_range(left, result, {0, left.rows}, {&panels[i], 1}, {{&run, 1}, left.column_stride, bias, false});
    }
  });
}

}  // namespace opweave::OPWEAVE_PRECISION
