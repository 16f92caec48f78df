// How any product is shared among threads and cut into blocks that fit the cache.
#pragma once

#include "../parallel.h"
#include "kernels.h"
#include "packing.h"

namespace opweave::OPWEAVE_PRECISION {

constexpr int64_t kMostLines = 1024;
constexpr int64_t kMostStridedLines = 256;  // Terms that lie far apart compete for few cache sets.
constexpr int64_t kTermsWorthAThread = 1 << 17;

struct Range {
  int64_t begin, end;
  int64_t size() const { return end - begin; }
};

// Part `index` of `parts`, with borders at multiples of `unit`.
inline Range part_of(Range whole, int64_t index, int64_t parts, int64_t unit = 1) {
  const int64_t units = ceil_div(whole.size(), unit);
  auto border = [&](int64_t at) { return std::min(whole.begin + units * at / parts * unit, whole.end); };
  return {border(index), border(index + 1)};
}

// Nearly equal blocks of whole vectors, none longer than `most`.
inline std::vector<Range> blocks_of(Range whole, int64_t most) {
  std::vector<Range> blocks(ceil_div(ceil_div(whole.size(), kLanes), most / kLanes));
  for (size_t i = 0; i < blocks.size(); ++i) blocks[i] = part_of(whole, i, blocks.size(), kLanes);
  return blocks;
}

inline int threads_for(int64_t terms) { return std::clamp<int64_t>(terms / kTermsWorthAThread, 1, thread_count()); }

// Calls `body(rows, columns)` for each thread's share, chosen so that it reads least. A row that stands for `height`
// rows of the product counts that often. Threads that share columns each pack them, so that none waits for another.
template <typename Body>
void in_shares(int64_t rows, int64_t height, int64_t columns, int64_t depth, Body body) {
  const int threads = threads_for(rows * height * columns * depth);
  int64_t down = 1;
  double least = 1e300;
  for (int64_t parts = threads; parts >= 1; --parts) {
    if (threads % parts) continue;
    const double own_rows = ceil_div(rows, parts) * height;
    const double own_columns = ceil_div(ceil_div(columns, kLanes), threads / parts) * kLanes;
    const double cost = own_rows * own_columns / 32 + own_rows + own_columns;
    if (cost < least) least = cost, down = parts;
  }
  in_parts(threads, [&](int64_t part) {
    const Range own_rows = part_of({0, rows}, part % down, down);
    const Range own_columns = part_of({0, columns}, part / down, threads / down, kLanes);
    if (own_rows.size() > 0 && own_columns.size() > 0) body(own_rows, own_columns);
  });
}

inline Matrix rows_in(const Matrix& matrix, Range range) {
  return {matrix.row(range.begin), range.size(), matrix.columns, matrix.row_stride, matrix.column_stride};
}

inline Matrix columns_in(const Matrix& matrix, Range range) { return rows_in(matrix.transposed(), range).transposed(); }

struct PackedBlock;

// Packs `right` block by block, and calls `body(depths, panels)` for each. Few rows get small blocks, which stay
// in the first-level cache.
template <typename Body>
void each_block(const Lines& right, Range columns, int64_t rows, int64_t lines_wanted, Body body) {
  const int64_t depth_parts = ceil_div(right.depth, std::max<int64_t>(lines_wanted / right.taps, kLanes));
  const int64_t most_lines = right.taps * (ceil_div(right.depth, depth_parts) + kLanes);
  const int64_t room = rows <= 2 * kRowsTogether && right.column_stride != 1 ? 0 : kBlockValues;
  const int64_t most_columns = std::max<int64_t>(room / most_lines / kPanelColumns, 1) * kPanelColumns;
  Real* block = scratch<PackedBlock>(most_lines * most_columns);
  for (int64_t first = columns.begin; first < columns.end; first += most_columns) {
    for (int64_t part = 0; part < depth_parts; ++part) {
      const Range depths = part_of({0, right.depth}, part, depth_parts, kLanes);
      Lines lines = right;
      lines.data += depths.begin * right.depth_stride;
      lines.depth = depths.size();
      const auto panels =
          panels_over(block, lines.taps * lines.depth, first, std::min(most_columns, columns.end - first));
      pack(lines, panels);
      body(depths, panels);
    }
  }
}

inline Lines lines_of(const Matrix& right) {
  return {right.data, 1, right.rows, 0, right.row_stride, right.column_stride};
}

inline void multiply_range(const Matrix& left, const Matrix& result, Range range, std::span<const Panel> panels,
                           const Sum& sum) {
  for (int64_t first = range.begin; first < range.end; first += kRowsTogether) {
    const size_t count = std::min(kRowsTogether, range.end - first);
    Row rows[kRowsTogether];
    for (size_t i = 0; i < count; ++i) rows[i] = {left.row(first + i), result.row(first + i)};
    multiply_rows({rows, count}, panels, sum);
  }
}

}  // namespace opweave::OPWEAVE_PRECISION
