// Moves a right-hand side into panels, and a result back out of them.
#pragma once

#include "kernels.h"
#include "tiles.h"

namespace opweave::OPWEAVE_PRECISION {

// A block of `taps` x `depth` lines, tap by tap. In memory, one of the three strides is 1.
struct Lines {
  Real* data;  // The first line's column 0.
  int64_t taps, depth;
  int64_t tap_stride, depth_stride, column_stride;
};

// Exchanges a square of values between adjacent places in memory and the given lines of a panel.
template <bool Packs>
__attribute__((noinline)) void move_square(Real* memory, int64_t column_stride, int columns, Real* const* lines,
                                           int count) {
  auto move = [&](int columns, int count) __attribute__((always_inline)) {
    const First adjacent(count);
    Vec square[kLanes];
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) {
      if constexpr (Packs) square[i] = i < columns ? adjacent.load(memory + i * column_stride) : Vec{};
      if constexpr (!Packs) square[i] = i < count ? load(lines[i]) : Vec{};
    }
    transpose(square);
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) {
      if (Packs && i < count) store(lines[i], square[i]);
      if (!Packs && i < columns) adjacent.store(memory + i * column_stride, square[i]);
    }
  };
  columns == kLanes&& count == kLanes ? move(kLanes, kLanes) : move(columns, count);
}

// `pitch` is the distance between the panel's lines.
template <bool Packs>
void move_transposed(const Lines& from, const Panel& panel, int64_t pitch) {
  // Lines are visited in the order of memory: `inner` of them are adjacent, or all if the two loops join up.
  const bool taps_inside = from.taps > 1 && from.tap_stride == 1;
  const int64_t inner = taps_inside ? from.taps : from.depth, outer = taps_inside ? from.depth : from.taps;
  const int64_t outer_stride = taps_inside ? from.depth_stride : from.tap_stride;
  const int64_t inner_lines = taps_inside ? from.depth : 1, outer_lines = taps_inside ? 1 : from.depth;
  const bool joined = outer_stride == inner;
  for (int64_t column = 0; column < panel.columns; column += kLanes) {
    const int columns = std::min<int64_t>(kLanes, panel.columns - column);
    for (int64_t i = 0, o = 0; o < outer;) {
      Real* memory = from.data + (panel.first + column) * from.column_stride + o * outer_stride + i;
      Real* lines[kLanes];
      int count = 0;
      while (count < kLanes) {
        lines[count++] = panel.data + (i * inner_lines + o * outer_lines) * pitch + column;
        if (++i < inner) continue;
        i = 0;
        if (++o == outer || !joined) break;
      }
      move_square<Packs>(memory, from.column_stride, columns, lines, count);
    }
  }
}

void copy_transposed(const Matrix& source, const Matrix& target) {
  const Matrix from = source, to = target;  // No store can change these copies.
  for (int64_t row = 0; row < from.rows; row += kLanes) {
    for (int64_t column = 0; column < from.columns; column += kLanes) {
      const int64_t rows = from.rows - row, columns = from.columns - column;
      Vec square[kLanes];
      if (rows >= kLanes && columns >= kLanes) {
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) square[i] = load(from.row(row + i) + column);
        transpose(square);
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) store(to.row(column + i) + row, square[i]);
        continue;
      }
      const First read(columns), written(rows);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) square[i] = i < rows ? read.load(from.row(row + i) + column) : Vec{};
      transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        if (i < columns) written.store(to.row(column + i) + row, square[i]);
      }
    }
  }
}

inline void pack(const Lines& from, std::span<const Panel> panels) {
  if (from.column_stride != 1) {
    for (const Panel& panel : panels) move_transposed<true>(from, panel, panel.width());
    return;
  }
  for (int64_t tap = 0, line = 0; tap < from.taps; ++tap) {
    for (int64_t depth = 0; depth < from.depth; ++depth, ++line) {
      const Real* source = from.data + tap * from.tap_stride + depth * from.depth_stride;
      for (const Panel panel : panels) {
        Real* target = panel.data + line * panel.width();
        for (int64_t column = 0; column < panel.columns; column += kLanes) {
          store(target + column, First(panel.columns - column).load(source + panel.first + column));
        }
      }
    }
  }
}

}  // namespace opweave::OPWEAVE_PRECISION
