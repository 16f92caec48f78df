// The core of every matrix product and convolution: a few rows times a packed panel, summed in registers.
//
// Rows are read where they lie, through pointers, and along a list of runs. So a convolution needs no matrix of
// patches, and skips its padding. Only the right-hand side is packed, a block at a time, into the level-2 cache.
#pragma once

#include <span>
#include <vector>

#include "simd.h"

namespace opweave::OPWEAVE_PRECISION {

constexpr int kWidestPanel = kRegisters == 32 ? 4 : 2;  // In vectors.
constexpr int64_t kPanelColumns = kWidestPanel * kLanes;
constexpr int64_t kBlockValues =
    (kVectorBytes == 64 ? 384 << 10 : 192 << 10) / sizeof(Real);  // Under half of a level-2 cache.
constexpr int64_t kRowsTogether = 24;                             // A whole number of tiles of any height.

struct Row {
  const Real* source;
  Real* target;
};

// `count` terms, from this offset in each row's source and this line of the panel.
struct Run {
  int64_t offset, line, count;
};

// Appends a run, or lengthens the last one.
inline void add_run(std::vector<Run>& runs, Run run, int64_t step) {
  if (run.count <= 0) return;
  Run* last = runs.empty() ? nullptr : &runs.back();
  if (last && last->offset + last->count * step == run.offset && last->line + last->count == run.line) {
    last->count += run.count;
  } else {
    runs.push_back(run);
  }
}

// Lines of whole vectors, which stand for the targets' columns from `first` on.
struct Panel {
  Real* data;
  int64_t first, columns;

  int64_t width() const { return whole_vectors(columns); }
};

// Panels of nearly equal width, since a narrow one is slow.
inline std::vector<Panel> panels_over(Real* block, int64_t lines, int64_t first, int64_t columns) {
  const int64_t vectors = ceil_div(columns, kLanes), count = ceil_div(vectors, kWidestPanel);
  std::vector<Panel> panels;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t begin = vectors * i / count * kLanes, end = vectors * (i + 1) / count * kLanes;
    panels.push_back({block + begin * lines, first + begin, std::min(end, columns) - begin});
  }
  return panels;
}

struct Sum {
  std::span<const Run> runs;
  int64_t step;      // Between a source's terms.
  const Real* bias;  // By column, or null.
  bool accumulate;   // Add to what the targets hold.
};

// A tile with fewer than `Height` rows repeats its last.
template <int Height, int Vectors, bool Strided>
__attribute__((noinline)) void multiply_tile(const Row* rows, int count, const Panel& panel, const Sum& sum) {
  Vec totals[Height][Vectors];
  const Real* sources[Height];
#pragma GCC unroll 8
  for (int r = 0; r < Height; ++r) {
    const Row& row = rows[std::min(r, count - 1)];
    sources[r] = row.source;
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      totals[r][v] = Vec{};
      if (v * kVectorBytes % 64 == 0) __builtin_prefetch(row.target + panel.first + v * kLanes, 1);
    }
  }
  const int64_t step = Strided ? sum.step : 1;
  for (const Run& run : sum.runs) {
    const Real *line = panel.data + run.line * Vectors * kLanes, *end = line + run.count * Vectors * kLanes;
    int64_t at = run.offset;
#pragma GCC unroll 4
    while (line != end) {
      Vec factors[Vectors];
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) factors[v] = load(line + v * kLanes);
#pragma GCC unroll 8
      for (int r = 0; r < Height; ++r) {
        const Vec term = splat(sources[r][at]);
#pragma GCC unroll 4
        for (int v = 0; v < Vectors; ++v) totals[r][v] = multiply_add(term, factors[v], totals[r][v]);
      }
      // No hardware prefetcher follows a long stride. The next rows' terms lie beside these. A narrower tile has no
      // load to spare for them.
      if constexpr (Strided && Vectors > 2) __builtin_prefetch(sources[Height - 1] + at + 64 / sizeof(Real), 0, 2);
      at += step;
      line += Vectors * kLanes;
    }
  }
  const int64_t first = panel.first;
  const Real* bias = sum.bias;
  const bool accumulate = sum.accumulate, has_start = accumulate || bias;
  auto finish = [&](int height, First last, bool adds) __attribute__((always_inline)) {
#pragma GCC unroll 8
    for (int r = 0; r < Height; ++r) {
      if (r >= height) break;
      Real* target = rows[r].target + first;
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) {
        const First lanes = v + 1 < Vectors ? First(kLanes) : last;
        if (adds) totals[r][v] += lanes.load((accumulate ? target : bias + first) + v * kLanes);
        lanes.store(target + v * kLanes, totals[r][v]);
      }
    }
  };
  if (count == Height && panel.columns == Vectors * kLanes) {  // A whole tile gets code without branches.
    has_start ? finish(Height, First(kLanes), true) : finish(Height, First(kLanes), false);
  } else {
    finish(count, First(panel.columns - (Vectors - 1) * kLanes), has_start);
  }
}

template <int Vectors, bool Strided>
void multiply_panel(const Row* rows, int count, const Panel& panel, const Sum& sum) {
  if constexpr (Vectors > 1) {
    if (panel.width() < Vectors * kLanes) return multiply_panel<Vectors - 1, Strided>(rows, count, panel, sum);
  }
  constexpr int kHeight = Vectors == kWidestPanel ? 6 : 8;
  while (count > 0) {
    const bool low = count <= 4 || (count > kHeight && count <= 8);
    const int height = std::min(count, low ? 4 : kHeight);
    (low ? multiply_tile<4, Vectors, Strided> : multiply_tile<kHeight, Vectors, Strided>)(rows, height, panel, sum);
    rows += height;
    count -= height;
  }
}

inline void multiply_rows(std::span<const Row> rows, std::span<const Panel> panels, const Sum& sum) {
  const auto multiply = sum.step == 1 ? multiply_panel<kWidestPanel, false> : multiply_panel<kWidestPanel, true>;
  for (size_t first = 0; first < rows.size(); first += kRowsTogether) {
    const int count = std::min<size_t>(kRowsTogether, rows.size() - first);
    for (const Panel& panel : panels) multiply(&rows[first], count, panel, sum);
  }
}

}  // namespace opweave::OPWEAVE_PRECISION
