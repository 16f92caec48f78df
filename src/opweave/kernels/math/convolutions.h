// Convolutions and their gradients as products over the images themselves, with the filters in either layout.
#pragma once

#include <numeric>

#include "taps.h"

namespace opweave::OPWEAVE_PRECISION {

constexpr int64_t kPixelsPerBlock = 256;
constexpr int64_t kPixelsSorted = 2048;

inline Lines lines_of(const Window& window, Towards towards, int64_t depth, const Filters& filters) {
  Lines lines{filters.data, window.taps(), depth, filters.tap_stride, filters.input_stride, filters.output_stride};
  if (towards == Towards::kInput) std::swap(lines.depth_stride, lines.column_stride);
  return lines;
}

void convolve(const Window& window, Towards towards, const Matrix& source, const Filters& filters, const Real* bias,
              const Matrix& target) {
  const PixelSorter sorter(window, towards, source, target);
  const Lines right = lines_of(window, towards, source.columns, filters);
  in_shares(sorter.lines(), sorter.width(), target.columns, right.taps * right.depth, [&](Range lines, Range columns) {
    std::vector<Run> runs;
    each_block(
        right, columns, lines.size() * sorter.width(), kMostLines, [&](Range depths, std::span<const Panel> panels) {
          sorter.each_kind(lines, kPixelsSorted, [&](std::span<const Row> rows, const std::vector<Reach::Tap>& taps) {
            runs.clear();
            for (auto tap : taps)
              add_run(runs, {tap.distance + depths.begin, tap.number * depths.size(), depths.size()}, 1);
            multiply_rows(rows, panels, {runs, 1, bias, depths.begin > 0});
          });
        });
  });
}

struct FilterSums;

// From a row of whole vectors for each tap and input channel.
inline void store_filters(Real* sums, int64_t taps, Range channels, Range columns, const Filters& result) {
  Real* corner = result.data + channels.begin * result.input_stride + columns.begin * result.output_stride;
  move_transposed<false>({corner, taps, channels.size(), result.tap_stride, result.input_stride, result.output_stride},
                         {sums, 0, columns.size()}, whole_vectors(columns.size()));
}

// One block of the gradient, from some lines of the output: a row of sums per tap and input channel.
inline void sum_filters(const Window& window, const Matrix& input, const Matrix& gradient, const Filters& result,
                        Range channels, Range columns, Range lines) {
  const int64_t width = window.x.output, pitch = whole_vectors(columns.size()),
                step = window.x.stride * input.row_stride;
  const int64_t sum_count = window.taps() * channels.size() * pitch, lines_per_block = ceil_div(kPixelsPerBlock, width);
  Real* sums = scratch<FilterSums>(sum_count);
  Real* block = scratch<PackedBlock>(lines_per_block * width * pitch);
  // Without padding all taps reach the same pixels, so a tile can span taps; that matters with few channels.
  const int64_t taps_together = window.y.padding + window.x.padding == 0 ? window.taps() : 1;
  std::vector<Row> rows;
  for (int64_t tap = 0; tap < window.taps(); ++tap) {
    const int64_t y = tap / window.x.kernel * window.y.dilation, x = tap % window.x.kernel * window.x.dilation;
    const Real* pixel = input.row(taps_together > 1 ? y * window.x.input + x : 0);
    for (int64_t channel = channels.begin; channel < channels.end; ++channel) {
      rows.push_back({pixel + channel, sums + rows.size() * pitch});
    }
  }
  std::vector<Run> runs;
  for (int64_t first = lines.begin; first < lines.end; first += lines_per_block) {
    const int64_t last = std::min(first + lines_per_block, lines.end), pixels = (last - first) * width;
    const auto panels = panels_over(block, pixels, 0, columns.size());
    pack({gradient.row(first * width) + columns.begin, 1, pixels, 0, gradient.row_stride, 1}, panels);
    for (int64_t tap = 0; tap < window.taps(); tap += taps_together) {
      const int64_t tap_y = tap / window.x.kernel, tap_x = tap % window.x.kernel;
      const Range down = outputs_reached(window.y, tap_y), across = outputs_reached(window.x, tap_x);
      runs.clear();
      for (int64_t line = first; line < last; ++line) {
        if (line % window.y.output < down.begin || line % window.y.output >= down.end) continue;
        const int64_t offset = pixel_under(window, line, tap_y, tap_x) * input.row_stride + across.begin * step;
        add_run(runs, {offset, (line - first) * width + across.begin, across.size()}, step);
      }
      const auto own = std::span(rows).subspan(tap * channels.size(), taps_together * channels.size());
      multiply_rows(own, panels, {runs, step, nullptr, first > lines.begin});
    }
  }
  store_filters(sums, window.taps(), channels, columns, result);
}

// Threads take blocks of the result. If there are too few of those they also take lines, into results of their own.
void filter_gradient(const Window& window, const Matrix& input, const Matrix& gradient, const Filters& result) {
  const auto columns = blocks_of({0, gradient.columns}, 2 * kPanelColumns);
  const int64_t size = window.taps() * input.columns * gradient.columns;
  std::vector<Range> channels(
      std::min(ceil_div(size, columns.size() * kBlockValues * 2 / 3), ceil_div(input.columns, kRowsTogether)));
  for (size_t i = 0; i < channels.size(); ++i)
    channels[i] = part_of({0, input.columns}, i, channels.size(), kRowsTogether);
  const int64_t blocks = channels.size() * columns.size(), lines = window.batch * window.y.output;
  const int threads = threads_for(size * gradient.rows);
  const int64_t line_parts = blocks >= 2 * threads ? 1 : std::min(threads / std::gcd<int64_t>(blocks, threads), lines);
  std::vector<Real> partial((line_parts - 1) * size);
  in_parts(threads, [&](int64_t thread) {
    const Range tasks = part_of({0, blocks * line_parts}, thread, threads);
    for (int64_t task = tasks.begin; task < tasks.end; ++task) {
      const int64_t block = task % blocks, part = task / blocks;
      Filters own = result;
      if (part > 0) own.data = &partial[(part - 1) * size];
      sum_filters(window, input, gradient, own, channels[block % channels.size()], columns[block / channels.size()],
                  part_of({0, lines}, part, line_parts));
    }
  });
  for (int64_t part = 1; part < line_parts; ++part) {
#pragma omp simd
    for (int64_t i = 0; i < size; ++i) result.data[i] += partial[(part - 1) * size + i];
  }
}

}  // namespace opweave::OPWEAVE_PRECISION
