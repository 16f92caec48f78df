// Message passing in one pass over a graph's edges, with no tensor of messages and no atomics.
//
// Each thread owns a range of the targets and picks its edges from the whole list, so every sum keeps eager's order.
// Weakness: all threads read all edges, and a node with most of them keeps one thread busy.
#pragma once

#include "products.h"

namespace opweave {

constexpr int64_t kEdgesPicked = 1024, kEdgesAhead = 8;

inline bool is_within(const Indices& indices, int64_t count, int64_t limit) {
  uint64_t largest = 0;
  for (int64_t i = 0; i < count; ++i) largest = std::max<uint64_t>(largest, indices[i]);
  return largest < uint64_t(limit);
}

bool add_over_edges(const Edges& edges, const Matrix& rows, const Matrix& start, const Matrix& sums) {
  if (!is_within(edges.targets, edges.count, sums.rows)) return false;
  if (edges.sources.data && !is_within(edges.sources, edges.count, rows.rows)) return false;
  const int64_t parts = threads_for(edges.count * sums.columns * 4),
                groups = edges.weights.data ? edges.weights.columns : 1;
  in_parts(parts, [=](int64_t part) {
    const Range own = part_of({0, sums.rows}, part, parts);
    const int64_t columns = sums.columns, width = columns / groups;
    for (int64_t row = own.begin; row < own.end; ++row) {
      along_row(columns, [&](int64_t at, First lanes) {
        lanes.store(sums.row(row) + at, start.data ? lanes.load(start.row(row) + at) : Vec{});
      });
    }
    auto source_of = [&](int64_t edge) { return rows.row(edges.sources.data ? edges.sources[edge] : edge); };
    for (int64_t first = 0; first < edges.count; first += kEdgesPicked) {
      int64_t picked[kEdgesPicked], count = 0;
      for (int64_t edge = first; edge < std::min(first + kEdgesPicked, edges.count); ++edge) {
        picked[count] = edge;  // Without a branch, which could not be predicted.
        count += uint64_t(edges.targets[edge] - own.begin) < uint64_t(own.size());
      }
      for (int64_t i = 0; i < count; ++i) {
        const int64_t edge = picked[i], later = picked[std::min(i + kEdgesAhead, count - 1)];
        const float *from = source_of(edge), *later_from = source_of(later), *later_to = sums.row(edges.targets[later]);
        float* to = sums.row(edges.targets[edge]);
        for (int64_t group = 0; group < groups; ++group) {
          const float weight = edges.weights.data ? edges.weights.row(edge)[group * edges.weights.column_stride] : 1;
          along_row(width, [&](int64_t at, First lanes) {
            at += group * width;
            __builtin_prefetch(later_from + at);
            __builtin_prefetch(later_to + at, 1);
            lanes.store(to + at, lanes.load(to + at) + weight * lanes.load(from + at));
          });
        }
      }
    }
  });
  return true;
}

}  // namespace opweave
