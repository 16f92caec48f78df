// libxsmm's micro-kernel in the place of ours, inside our sharing among threads and our packing.
#include "math/blocks.h"

// It redefines macros that the standard headers depend on, so it comes last.
#include <libxsmm.h>

using namespace opweave;

struct Block;

// Calls `kernel(left, panel, result, adds)` for some rows at a time, with panels of `width` columns.
template <typename Kernel>
void in_blocks(const Matrix& left, const Matrix& right, const Matrix& result, int64_t width, Kernel kernel) {
  constexpr int64_t kRows = 96;
  const int64_t most_depth = left.column_stride == 1 ? 512 : kMostStridedLines;
  const int64_t most_columns = std::max<int64_t>(kBlockValues / std::min(most_depth, right.rows) / width, 1) * width;
  in_shares(left.rows, 1, right.columns, right.rows, [&](Range rows, Range columns) {
    float* block = scratch<Block>(most_depth * most_columns);
    for (int64_t first = columns.begin; first < columns.end; first += most_columns) {
      for (const Range depths : blocks_of({0, right.rows}, most_depth)) {
        std::vector<Panel> panels;
        for (int64_t at = first; at < std::min(first + most_columns, columns.end); at += width) {
          panels.push_back({block + (at - first) * depths.size(), at, std::min(width, columns.end - at)});
        }
        pack(lines_of(rows_in(right, depths)), panels);
        for (int64_t row = rows.begin; row < rows.end; row += kRows) {
          const Range own{row, std::min(row + kRows, rows.end)};
          kernel(columns_in(rows_in(left, own), depths), panels, rows_in(result, own), depths.begin > 0);
        }
      }
    }
  });
}

// Its matrices are column-major, so it computes the transpose.
extern "C" void with_libxsmm(const Matrix* left, const Matrix* right, const Matrix* result, int64_t width) {
  in_blocks(*left, *right, *result, width, [](const Matrix& rows, const auto& panels, const Matrix& sums, bool adds) {
    constexpr auto kType = LIBXSMM_DATATYPE_F32;
    const bool is_strided = rows.column_stride != 1;
    const int flags = (adds ? 0 : LIBXSMM_GEMM_FLAG_BETA_0) | (is_strided ? LIBXSMM_GEMM_FLAG_TRANS_B : 0);
    for (const Panel& panel : panels) {
      const auto shape = libxsmm_create_gemm_shape(panel.columns, rows.rows, rows.columns, panel.width(),
                                                   is_strided ? rows.column_stride : rows.row_stride, sums.row_stride,
                                                   kType, kType, kType, kType);
      libxsmm_gemm_param operands{};
      operands.a.primary = panel.data;
      operands.b.primary = rows.data;
      operands.c.primary = sums.data + panel.first;
      libxsmm_dispatch_gemm(shape, flags, LIBXSMM_GEMM_PREFETCH_NONE)(&operands);
    }
  });
}
