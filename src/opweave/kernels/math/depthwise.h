// Convolutions whose groups are no wider than a vector, which then holds several. Average pooling is one too.
#pragma once

#include <bit>

#include "taps.h"

namespace opweave::OPWEAVE_PRECISION {

constexpr int kWidestNarrowGroup = 8;  // A product is as fast for wider ones.

struct ChannelFilters;

// In each group of `Width` lanes, every lane gets the group's item `Item`.
template <int Width, int Item, int... Lane>
OPWEAVE_INLINE Vec spread(Vec value, std::integer_sequence<int, Lane...>) {
  return shuffled<(Lane / Width * Width + Item)...>(value, value);
}

// Calls `body(item, spread channels)` for each item of the groups that begin at `from`.
template <int Width, typename Body>
OPWEAVE_INLINE void each_item(const Real* from, First lanes, Body body) {
  [&]<int... Item>(std::integer_sequence<int, Item...>) __attribute__((always_inline)) {
    if constexpr (Width == kLanes) {
      (body(Item, splat(from[Item])), ...);
    } else {
      const Vec channels = Width > 1 ? in_register(lanes.load(from)) : lanes.load(from);
      (body(Item, spread<Width, Item>(channels, kEveryLane)), ...);
    }
  }(std::make_integer_sequence<int, Width>());
}

template <int Widest = std::min(kLanes, kWidestNarrowGroup), typename Body>
void with_width(int64_t width, Body body) {
  if constexpr (Widest > 1) {
    if (width < Widest) return with_width<Widest / 2>(width, body);
  }
  body(std::integral_constant<int, Widest>());
}

bool are_groups_narrow(int64_t width) {
  return std::has_single_bit(uint64_t(width)) && width <= std::min(kLanes, kWidestNarrowGroup);
}

// From [channel][item][tap] to a row for each item and tap, with a column for each channel of the target.
inline Real* filters_by_item(const Real* filters, int64_t channels, int64_t width, int64_t taps, Towards towards) {
  const int64_t pitch = whole_vectors(channels), lines = width * taps;
  Real* rows = scratch<ChannelFilters>(lines * pitch);
  move_transposed<true>({const_cast<Real*>(filters), 1, lines, 0, 1, lines}, {rows, 0, channels}, pitch);
  for (int64_t item = 1; item < width && towards == Towards::kInput; ++item) {
    for (int64_t tap = 0; tap < taps; ++tap) {
      for (int64_t other = 0; other < item; ++other) {
        Real *own = rows + (item * taps + tap) * pitch, *theirs = rows + (other * taps + tap) * pitch;
        for (int64_t group = 0; group < channels; group += width) std::swap(own[group + other], theirs[group + item]);
      }
    }
  }
  return rows;
}

// Stores `finish(sum)` for each sum.
template <int Width, typename Finish>
void sum_windows(const Window& window, Towards towards, const Matrix& source, const Real* filters, const Real* bias,
                 const Matrix& target, Finish finish) {
  constexpr size_t kPixelsAtOnce = Width + 10 <= kRegisters ? 8 : 6;
  const PixelSorter sorter(window, towards, source, target);
  const int64_t channels = source.columns, pitch = whole_vectors(channels), item_pitch = window.taps() * pitch;
  in_parallel(sorter.lines(), sorter.width() * channels * 2 * Width, [&](int64_t begin, int64_t end) {
    const Real* by_item = filters_by_item(filters, channels, Width, window.taps(), towards);
    sorter.each_kind({begin, end}, kBlockValues / 2 / channels + 1, [&](std::span<const Row> rows, const auto& taps) {
      for (size_t first = 0; first < rows.size(); first += kPixelsAtOnce) {
        Row own[kPixelsAtOnce];  // The last may be repeated.
        for (size_t r = 0; r < kPixelsAtOnce; ++r) own[r] = rows[std::min(first + r, rows.size() - 1)];
        along_row(channels, [&](int64_t at, First lanes) __attribute__((always_inline)) {
          Vec sums[kPixelsAtOnce];
#pragma GCC unroll 8
          for (Vec& sum : sums) sum = bias ? lanes.load(bias + at) : Vec{};
          for (const Reach::Tap tap : taps) {
            Vec factors[Width];
#pragma GCC unroll 8
            for (int item = 0; item < Width; ++item) {
              factors[item] = in_register(load(by_item + item * item_pitch + tap.number * pitch + at));
            }
#pragma GCC unroll 8
            for (size_t r = 0; r < kPixelsAtOnce; ++r) {
              each_item<Width>(own[r].source + tap.distance + at, lanes,
                               [&](int item, Vec term) { sums[r] = multiply_add(term, factors[item], sums[r]); });
            }
          }
#pragma GCC unroll 8
          for (size_t r = 0; r < kPixelsAtOnce; ++r) lanes.store(own[r].target + at, finish(sums[r]));
        });
      }
    });
  });
}

void convolve_channels(const Window& window, Towards towards, int64_t width, const Matrix& source, const Real* filters,
                       const Real* bias, const Matrix& target) {
  with_width(width, [&](auto known) {
    sum_windows<known()>(window, towards, source, filters, bias, target, [](Vec sum) { return sum; });
  });
}

// It divides last, since nine ninths do not add up to 1 and the mean of a mask must.
void average_windows(const Window& window, Towards towards, const Matrix& source, const Matrix& target) {
  const std::vector<Real> ones(source.columns * window.taps(), 1);
  const Real taps = window.taps();
  sum_windows<1>(window, towards, source, ones.data(), nullptr, target, [taps](Vec sum) { return sum / taps; });
}

// Adds some pixels' terms to the sums of a few taps. Each row leads from the input to the output's gradient.
template <int Width, int Taps>
void sum_taps(std::span<const Row> rows, std::span<const Reach::Tap> taps, int64_t channels, Real* sums, int64_t pitch,
              int64_t item_pitch) {
  if constexpr (Taps > 1) {
    if (taps.size() < Taps) return sum_taps<Width, (Taps + 1) / 3>(rows, taps, channels, sums, pitch, item_pitch);
  }
  for (; taps.size() >= Taps; taps = taps.subspan(Taps)) {
    along_row(channels, [&](int64_t at, First lanes) __attribute__((always_inline)) {
      Vec totals[Taps][Width] = {};
      for (const Row& row : rows) {
        const Vec gradient = in_register(lanes.load(row.target + at));
#pragma GCC unroll 9
        for (int t = 0; t < Taps; ++t) {
          each_item<Width>(row.source + at + taps[t].distance, lanes, [&](int item, Vec term) {
            totals[t][item] = multiply_add(term, gradient, totals[t][item]);
          });
        }
      }
#pragma GCC unroll 9
      for (int t = 0; t < Taps; ++t) {
#pragma GCC unroll 8
        for (int item = 0; item < Width; ++item) {
          Real* sum = sums + item * item_pitch + taps[t].number * pitch + at;
          store(sum, load(sum) + totals[t][item]);
        }
      }
    });
  }
  if (!taps.empty()) sum_taps<Width, Taps>(rows, taps, channels, sums, pitch, item_pitch);
}

void channel_filter_gradient(const Window& window, int64_t width, const Matrix& input, const Matrix& gradient,
                             Real* result) {
  constexpr size_t kPixelsSummed = 32;  // They stay in the first-level cache for all taps.
  const PixelSorter sorter(window, Towards::kOutput, input, gradient);
  const int64_t channels = input.columns, pitch = whole_vectors(channels), item_pitch = window.taps() * pitch;
  const int64_t size = width * item_pitch, parts = threads_for(gradient.rows * size);
  std::vector<Real> sums(parts * size);
  in_parts(parts, [&](int64_t part) {
    const Range lines = part_of({0, sorter.lines()}, part, parts);
    sorter.each_kind(lines, 8 * kPixelsSummed, [&](std::span<const Row> rows, const auto& taps) {
      for (size_t first = 0; first < rows.size(); first += kPixelsSummed) {
        const auto some = rows.subspan(first, std::min(kPixelsSummed, rows.size() - first));
        with_width(width, [&](auto known) {
          constexpr int kTaps = known() == 1 ? 9 : known() <= 4 ? 3 : 1;  // As many as the registers hold.
          sum_taps<known(), kTaps>(some, taps, channels, &sums[part * size], pitch, item_pitch);
        });
      }
    });
  });
  for (int64_t part = 1; part < parts; ++part) {
#pragma omp simd
    for (int64_t i = 0; i < size; ++i) sums[i] += sums[part * size + i];
  }
  const int64_t lines = width * window.taps();
  move_transposed<false>({result, 1, lines, 0, 1, lines}, {sums.data(), 0, channels}, pitch);
}

}  // namespace opweave::OPWEAVE_PRECISION
