// Convolutions with one filter per channel. Average pooling is one too.
#pragma once

#include "taps.h"

namespace opweave::OPWEAVE_PRECISION {

constexpr size_t kPixelsAtOnce = 4;

struct ChannelFilters;

// Stores `finish(sum)` for each sum.
template <typename Finish>
void sum_windows(const Window& window, Towards towards, const Matrix& source, const Real* filters, const Real* bias,
                 const Matrix& target, Finish finish) {
  const PixelSorter sorter(window, towards, source, target);
  const int64_t channels = source.columns, pitch = whole_vectors(channels);
  in_parallel(sorter.lines(), sorter.width() * channels * 2, [&](int64_t begin, int64_t end) {
    Real* by_tap = scratch<ChannelFilters>(window.taps() * pitch);
    move_transposed<true>({const_cast<Real*>(filters), 1, window.taps(), 0, 1, window.taps()}, {by_tap, 0, channels},
                          pitch);
    sorter.each_kind({begin, end}, kBlockValues / 2 / channels + 1, [&](std::span<const Row> rows, const auto& taps) {
      for (size_t first = 0; first < rows.size(); first += kPixelsAtOnce) {
        Row own[kPixelsAtOnce];  // The last may be repeated.
        for (size_t r = 0; r < kPixelsAtOnce; ++r) own[r] = rows[std::min(first + r, rows.size() - 1)];
        along_row(channels, [&](int64_t at, First lanes) {
          Vec sums[kPixelsAtOnce];
#pragma GCC unroll 4
          for (Vec& sum : sums) sum = bias ? lanes.load(bias + at) : Vec{};
          for (const Reach::Tap tap : taps) {
            const Vec factor = load(by_tap + tap.number * pitch + at);
#pragma GCC unroll 4
            for (size_t r = 0; r < kPixelsAtOnce; ++r)
              sums[r] = multiply_add(lanes.load(own[r].source + tap.distance + at), factor, sums[r]);
          }
#pragma GCC unroll 4
          for (size_t r = 0; r < kPixelsAtOnce; ++r) lanes.store(own[r].target + at, finish(sums[r]));
        });
      }
    });
  });
}

void convolve_channels(const Window& window, Towards towards, const Matrix& source, const Real* filters,
                       const Real* bias, const Matrix& target) {
  sum_windows(window, towards, source, filters, bias, target, [](Vec sum) { return sum; });
}

// It divides last, since nine ninths do not add up to 1 and the mean of a mask must.
void average_windows(const Window& window, Towards towards, const Matrix& source, const Matrix& target) {
  const std::vector<Real> ones(source.columns * window.taps(), 1);
  const Real taps = window.taps();
  sum_windows(window, towards, source, ones.data(), nullptr, target, [taps](Vec sum) { return sum / taps; });
}

void channel_filter_gradient(const Window& window, const Matrix& input, const Matrix& gradient, Real* result) {
  const int64_t channels = input.columns, taps = window.taps(), pitch = whole_vectors(channels) + kLanes;
  const int64_t lines = window.batch * window.y.output, parts = threads_for(gradient.rows * channels * taps);
  const int64_t input_step = window.x.stride * input.row_stride, gradient_step = gradient.row_stride;
  std::vector<Real> sums(parts * taps * pitch);
  std::vector<Range> down, across;
  for (int64_t tap = 0; tap < window.y.kernel; ++tap) down.push_back(outputs_reached(window.y, tap));
  for (int64_t tap = 0; tap < window.x.kernel; ++tap) across.push_back(outputs_reached(window.x, tap));
  in_parts(parts, [&](int64_t part) {
    const Range own = part_of({0, lines}, part, parts);
    for (int64_t line = own.begin; line < own.end; ++line) {
      for (int64_t tap_y = 0, y = line % window.y.output; tap_y < window.y.kernel; ++tap_y) {
        if (y < down[tap_y].begin || y >= down[tap_y].end) continue;
        const int64_t under = pixel_under(window, line, tap_y, 0);
        for (int64_t tap_x = 0; tap_x < window.x.kernel; ++tap_x) {
          const Range pixels = across[tap_x];
          const Real* inputs = input.row(under + tap_x * window.x.dilation + pixels.begin * window.x.stride);
          const Real* gradients = gradient.row(line * window.x.output + pixels.begin);
          Real* totals = &sums[(part * taps + tap_y * window.x.kernel + tap_x) * pitch];
          for (int64_t at = 0; at < channels; at += 2 * kLanes) {
            const First low(channels - at), high(channels - at - kLanes);
            Vec first{}, second{};
            const Real *in = inputs + at, *out = gradients + at;
            for (int64_t left = pixels.size(); left > 0; --left, in += input_step, out += gradient_step) {
              first += low.load(in) * low.load(out);
              second += high.load(in + kLanes) * high.load(out + kLanes);
            }
            store(totals + at, load(totals + at) + first);
            store(totals + at + kLanes, load(totals + at + kLanes) + second);
          }
        }
      }
    }
  });
  for (int64_t part = 1; part < parts; ++part) {
#pragma omp simd
    for (int64_t i = 0; i < taps * pitch; ++i) sums[i] += sums[part * taps * pitch + i];
  }
  move_transposed<false>({result, 1, taps, 0, 1, taps}, {sums.data(), 0, channels}, pitch);
}

}  // namespace opweave::OPWEAVE_PRECISION
