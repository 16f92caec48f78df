// Softmax over rows, and its gradient.
#pragma once

#include <cmath>

#include "../parallel.h"
#include "functions.h"
#include "kernels.h"

namespace opweave {

void softmax(Softmax kind, const Matrix& input, const Matrix& result) {
  const int64_t columns = input.columns;
  auto larger = [](Vec a, Vec b) { return a > b ? a : b; };
  in_parallel(input.rows, 2 * columns, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const float* from = input.row(row);
      float* to = result.row(row);
      Vec largest = splat(-INFINITY), sum{};
      along_row(columns, [&](int64_t at, First lanes) {
        largest = lanes.lanes() ? larger(lanes.load(from + at), largest) : largest;
      });
      largest = across_lanes(largest, larger);
      if (kind == Softmax::kSafe && std::all_of(from, from + columns, [](float value) { return value == -INFINITY; })) {
        std::fill_n(to, columns, 0.f);
        continue;
      }
      along_row(columns, [&](int64_t at, First lanes) {
        const Vec shifted = lanes.load(from + at) - largest, power = lanes.lanes() ? exp(shifted) : Vec{};
        __builtin_prefetch(from + input.row_stride + at);
        lanes.store(to + at, kind == Softmax::kLog ? shifted : power);
        sum += power;
      });
      const float total = sum_of_lanes(sum)[0];
      const float scale = kind == Softmax::kLog ? 1 : 1 / total, shift = kind == Softmax::kLog ? std::log(total) : 0;
      along_row(columns, [&](int64_t at, First lanes) { lanes.store(to + at, lanes.load(to + at) * scale - shift); });
    }
  });
}

void softmax_backward(Softmax kind, const Matrix& gradient, const Matrix& output, const Matrix& result) {
  const int64_t columns = output.columns;
  const bool logs = kind == Softmax::kLog;
  in_parallel(output.rows, 2 * columns, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const float *after = gradient.row(row), *values = output.row(row);
      float* to = result.row(row);
      Vec sum{};
      along_row(columns, [&](int64_t at, First lanes) {
        sum += logs ? lanes.load(after + at) : lanes.load(after + at) * lanes.load(values + at);
      });
      sum = sum_of_lanes(sum);
      along_row(columns, [&](int64_t at, First lanes) {
        const Vec own = lanes.load(after + at), value = lanes.load(values + at);
        __builtin_prefetch(after + gradient.row_stride + at);
        lanes.store(to + at, logs ? own - exp(value) * sum : value * (own - sum));
      });
    }
  });
}

}  // namespace opweave
