// Convolutions and their gradients with fewer multiplications (Winograd; Lavin and Gray, 2016).
//
// Tiles of 6 x 6 pixels and the filters are transformed, multiplied point by point as matrices over the channels, and
// transformed back. That saves 4 times the work for 3 x 3 filters, 2.8 for 5 x 5 and 2 for 1 x 3. Channels go in blocks
// whose transforms stay in the cache, so none is ever stored whole. Rounding errors follow the largest values of a tile,
// so a tile with far fainter pixels, or exact zeros, is done in the plain way. So is the filters' gradient for a channel
// with far fainter taps. Weakness: errors are still about ten times a plain convolution's.
#pragma once

#include <atomic>

#include "convolutions.h"
#include "functions.h"
#include "interpolation.h"

namespace opweave {

constexpr int64_t kTileColumns = 128, kTileDepth = 64;
constexpr int64_t kTilesMultiplied = 24, kTilesSummed = 48;
constexpr float kMostContrast = 128;  // Between a tile's pixels. The faintest then keeps about 14 bits.
constexpr float kMostTapContrast = 32;
constexpr int64_t kChannelsPerPlainOne = 8;  // If more are uneven, it is quicker to do all in the plain way.

// The transforms for one shape of filter.
struct Scheme {
  struct Extent {
    int64_t y, x;
    int64_t count() const { return y * x; }
  };
  Extent inputs, outputs;  // Of a tile.
  decltype(&spread<Unchanged, Unchanged>) spread_inputs, spread_filters, spread_outputs;
  decltype(&collect<Unchanged, Unchanged>) collect_outputs, collect_filters;

  int64_t points() const { return inputs.count(); }
  Extent taps() const { return {inputs.y + 1 - outputs.y, inputs.x + 1 - outputs.x}; }
};

template <bool IsSquare, int Taps>
constexpr Scheme scheme_of() {
  constexpr int kOutputs = kPoints + 1 - Taps;
  auto down = []<typename Across>(Across) { return std::conditional_t<IsSquare, Across, Unchanged>(); };
  return {{IsSquare ? kPoints : 1, kPoints},
          {IsSquare ? kOutputs : 1, kOutputs},
          spread<decltype(down(Lagrange())), Lagrange>,
          spread<decltype(down(Evaluate<Taps>())), Evaluate<Taps>>,
          spread<decltype(down(Evaluate<kOutputs>())), Evaluate<kOutputs>>,
          collect<decltype(down(Moments<kOutputs>())), Moments<kOutputs>>,
          collect<decltype(down(Moments<Taps>())), Moments<Taps>>};
}

inline Scheme scheme_for(const Window& window) {
  if (window.y.kernel == 1) return scheme_of<false, 3>();
  return window.y.kernel == 3 ? scheme_of<true, 3>() : scheme_of<true, 5>();
}

// Covers a window's output with tiles. A dilated tile takes every so many pixels.
class Tiling {
 public:
  Tiling(const Window& window, const Scheme& scheme)
      : window_(window), scheme_(scheme), down_(starts(window.y, scheme.outputs.y)), across_(starts(window.x, scheme.outputs.x)) {}

  int64_t count() const { return window_.batch * down_.size() * across_.size(); }

  // The pixels of a tile, from a channel on. Those beyond the image are `outside`.
  float* const* inputs(int64_t tile, const Matrix& image, int64_t channel, float* outside) {
    return pixels(inputs_, tile, image, channel, outside, scheme_.inputs, {window_.y.input, window_.x.input},
                  {window_.y.padding, window_.x.padding});
  }

  float* const* outputs(int64_t tile, const Matrix& image, int64_t channel, float* outside) {
    return pixels(outputs_, tile, image, channel, outside, scheme_.outputs, {window_.y.output, window_.x.output}, {0, 0});
  }

 private:
  using Extent = Scheme::Extent;

  static std::vector<int64_t> starts(const Window::Axis& axis, int64_t length) {
    std::vector<int64_t> all;
    for (int64_t first = 0; first < axis.output; first += length * axis.dilation) {
      for (int64_t start = first; start < std::min(first + axis.dilation, axis.output); ++start) all.push_back(start);
    }
    return all;
  }

  __attribute__((noinline)) float* const* pixels(float** list, int64_t tile, const Matrix& image, int64_t channel,
                                                 float* outside, Extent count, Extent size, Extent padding) {
    const int64_t line = tile / across_.size(), sample = line / down_.size();
    const int64_t top = down_[line % down_.size()] - padding.y, left = across_[tile % across_.size()] - padding.x;
    const int64_t row_stride = image.row_stride, step = window_.x.dilation;
    float** next = list;
    for (int64_t i = 0; i < count.y; ++i) {
      const int64_t y = top + i * window_.y.dilation, first = (sample * size.y + y) * size.x;
      const uint64_t width = y >= 0 && y < size.y ? size.x : 0;
      for (int64_t j = 0, x = left; j < count.x; ++j, x += step) {
        *next++ = uint64_t(x) < width ? image.data + channel + (first + x) * row_stride : outside;
      }
    }
    return list;
  }

  Window window_;
  Scheme scheme_;
  std::vector<int64_t> down_, across_;
  float *inputs_[kPoints * kPoints], *outputs_[kPoints * kPoints];
};

// A matrix of whole vectors for each point.
struct Stack {
  template <typename Purpose>
  static Stack in_scratch(const Scheme& scheme, int64_t rows, int64_t columns) {
    const int64_t width = whole_vectors(columns), pitch = rows * width | kLanes;  // Odd, to spread over cache sets.
    return {scratch<Purpose>(scheme.points() * pitch), width, pitch};
  }

  float* row(int64_t point, int64_t index) const { return data + point * pitch + index * width; }

  float* data;
  int64_t width, pitch;
};

struct SpreadInputs;
struct SpreadOutputs;
struct SpreadFilters;

// The same panels at the next point.
inline void move_on(std::span<Panel> panels, int64_t pitch) {
  for (Panel& panel : panels) panel.data += pitch;
}

// The input's gradient is a convolution too, with the filters mirrored.
inline Window reversed(Window window) {
  for (Window::Axis* axis : {&window.y, &window.x}) {
    std::swap(axis->input, axis->output);
    axis->padding = axis->dilation * (axis->kernel - 1) - axis->padding;
  }
  return window;
}

// Adds the share of some input channels to some output channels.
class TileBlock {
 public:
  TileBlock(const Scheme& scheme, Lines filters, bool is_mirrored, Range depths, Range columns, const float* bias)
      : scheme_(scheme), is_mirrored_(is_mirrored), depths_(depths), columns_(columns), bias_(bias ? bias + columns.begin : nullptr),
        weights_(Stack::in_scratch<SpreadFilters>(scheme, depths.size(), columns.size())) {
    filters.data += depths.begin * filters.depth_stride + columns.begin * filters.column_stride;
    filters.depth = depths.size();
    const int64_t lines = filters.taps * filters.depth;
    plain_ = panels_over(scratch<PackedBlock>(lines * weights_.width), lines, 0, columns.size());
    pack(filters, plain_);
    for (const Panel& panel : plain_) {
      const int64_t size = filters.depth * panel.width();
      float* taps[kPoints * kPoints];
      for (int64_t tap = 0; tap < filters.taps; ++tap) taps[tap] = panel.data + stored_as(tap) * size;
      scheme.spread_filters(taps, size, weights_.data + panel.first * filters.depth, weights_.pitch);
    }
  }

  // Returns whether all results are finite.
  bool add(Tiling& tiling, Range tiles, const Matrix& source, const Matrix& target) {
    const Stack inputs = Stack::in_scratch<SpreadInputs>(scheme_, kTilesMultiplied, depths_.size());
    const Stack outputs = Stack::in_scratch<SpreadOutputs>(scheme_, kTilesMultiplied, columns_.size());
    auto inputs_of = [&](int64_t tile) { return tiling.inputs(tile, source, depths_.begin, zeros_); };
    const Run run{0, 0, depths_.size()};
    for (int64_t first = tiles.begin; first < tiles.end; first += kTilesMultiplied) {
      const size_t count = std::min(kTilesMultiplied, tiles.end - first);
      for (size_t i = 0; i < count; ++i) scheme_.spread_inputs(inputs_of(first + i), depths_.size(), inputs.row(0, i), inputs.pitch);
      auto panels = panels_over(weights_.data, depths_.size(), 0, weights_.width);
      for (int64_t point = 0; point < scheme_.points(); ++point, move_on(panels, weights_.pitch)) {
        Row rows[kTilesMultiplied];
        for (size_t i = 0; i < count; ++i) rows[i] = {inputs.row(point, i), outputs.row(point, i)};
        multiply_rows({rows, count}, panels, {{&run, 1}, 1, nullptr, false});
      }
      for (size_t i = 0; i < count; ++i) {
        float* const* pixels = tiling.outputs(first + i, target, columns_.begin, unused_);
        if (!is_even(outputs.row(0, i), outputs.pitch, pixels)) {
          add_plainly(inputs_of(first + i), pixels);
        } else if (!scheme_.collect_outputs(outputs.row(0, i), outputs.pitch, columns_.size(), bias_, depths_.begin > 0, pixels)) {
          return false;
        }
      }
    }
    return true;
  }

 private:
  int64_t stored_as(int64_t tap) const { return is_mirrored_ ? scheme_.taps().count() - 1 - tap : tap; }

  // Judged by the first vector of channels.
  bool is_even(const float* values, int64_t pitch, float* const* pixels) const {
    Vec samples[kPoints * kPoints], largest{};
    float* places[kPoints * kPoints];
    const int64_t count = scheme_.outputs.count();
    for (int64_t i = 0; i < count; ++i) places[i] = reinterpret_cast<float*>(&samples[i]);
    if (!scheme_.collect_outputs(values, pitch, kLanes, nullptr, false, places)) return true;  // Which the caller finds again.
    for (int64_t i = 0; i < count; ++i) {
      samples[i] = sum_of_lanes(magnitude(samples[i]));
      largest = samples[i] > largest ? samples[i] : largest;
    }
    for (int64_t i = 0; i < count; ++i) {
      if (pixels[i] != unused_ && samples[i][0] * kMostContrast < largest[0]) return false;
    }
    return true;
  }

  void add_plainly(float* const* inputs, float* const* outputs) const {
    const Scheme::Extent taps = scheme_.taps(), size = scheme_.outputs;
    for (int64_t tap = 0; tap < taps.count(); ++tap) {
      Row rows[kPoints * kPoints];
      for (int64_t i = 0; i < size.count(); ++i) {
        rows[i] = {inputs[(i / size.x + tap / taps.x) * scheme_.inputs.x + i % size.x + tap % taps.x], outputs[i]};
      }
      const Run run{0, stored_as(tap) * depths_.size(), depths_.size()};
      multiply_rows({rows, size_t(size.count())}, plain_, {{&run, 1}, 1, bias_, depths_.begin + tap > 0});
    }
  }

  const Scheme& scheme_;
  bool is_mirrored_;
  Range depths_, columns_;
  const float* bias_;
  Stack weights_;
  std::vector<Panel> plain_;
  float zeros_[kTileDepth] = {}, unused_[kTileColumns] = {};  // What lies beyond the source, and the target.
};

bool convolve_in_tiles(const Window& window, Towards towards, const Matrix& source, const Filters& filters,
                       const float* bias, const Matrix& target) {
  const Scheme scheme = scheme_for(window);
  const bool backwards = towards == Towards::kInput;
  const Tiling shared(backwards ? reversed(window) : window, scheme);
  const Lines lines = lines_of(window, towards, source.columns, filters);
  std::atomic<bool> is_finite = true;
  in_shares(shared.count(), 1, target.columns, scheme.points() * source.columns, [&](Range tiles, Range own_columns) {
    Tiling tiling = shared;
    for (Range columns : blocks_of(own_columns, kTileColumns)) {
      for (Range depths : blocks_of({0, source.columns}, kTileDepth)) {
        if (!TileBlock(scheme, lines, backwards, depths, columns, bias).add(tiling, tiles, source, target)) is_finite = false;
      }
    }
  });
  return is_finite;
}

// Whether one tap's gradients for an input channel are all far below another's, as when only a corner of it is bright.
inline bool has_faint_tap(float* const* taps, int64_t count, int64_t first, int64_t columns) {
  float faintest = INFINITY, brightest = 0;
  for (int64_t tap = 0; tap < count; ++tap) {
    float largest = 0;
#pragma omp simd reduction(max : largest)
    for (int64_t i = first; i < first + columns; ++i) {
      const float size = std::abs(taps[tap][i]);
      largest = size > largest ? size : largest;
    }
    faintest = std::min(faintest, largest);
    brightest = std::max(brightest, largest);
  }
  return faintest * kMostTapContrast < brightest;
}

inline void redo_plainly(const Window& window, const Matrix& input, const Matrix& gradient, const Filters& result,
                         int64_t channel) {
  const int64_t taps = window.taps();
  std::vector<float> dense(gradient.columns * taps);
  filter_gradient(window, {input.data + channel, input.rows, 1, input.row_stride, 1}, gradient, {dense.data(), taps, taps, 1});
  float* own = result.data + channel * result.input_stride;
  for (size_t i = 0; i < dense.size(); ++i) own[i / taps * result.output_stride + i % taps * result.tap_stride] = dense[i];
}

bool filter_gradient_in_tiles(const Window& window, const Matrix& input, const Matrix& gradient, const Filters& result) {
  const Scheme scheme = scheme_for(window);
  const Tiling shared(window, scheme);
  std::atomic<bool> is_finite = true;
  std::vector<std::atomic<bool>> is_uneven(input.columns);

  auto sum_block = [&](const Filters& own, Range channels, Range columns, Range tiles) {
    Tiling tiling = shared;
    const Stack sums = Stack::in_scratch<SpreadFilters>(scheme, channels.size(), columns.size());
    const Stack inputs = Stack::in_scratch<SpreadInputs>(scheme, kTilesSummed, channels.size());
    const Stack outputs = Stack::in_scratch<SpreadOutputs>(scheme, kTilesSummed, columns.size());
    float zeros[std::max(kTileDepth, kTileColumns)] = {};
    for (int64_t first = tiles.begin; first < tiles.end; first += kTilesSummed) {
      const int64_t count = std::min(kTilesSummed, tiles.end - first);
      auto panels = panels_over(outputs.data, count, 0, outputs.width);
      for (int64_t i = 0; i < count; ++i) {
        scheme.spread_inputs(tiling.inputs(first + i, input, channels.begin, zeros), channels.size(), inputs.row(0, i), inputs.pitch);
        for (const Panel& panel : panels) {
          scheme.spread_outputs(tiling.outputs(first + i, gradient, columns.begin + panel.first, zeros),
                                std::min(panel.columns, columns.size() - panel.first), panel.data + i * panel.width(), outputs.pitch);
        }
      }
      const Run run{0, 0, count};
      for (int64_t point = 0; point < scheme.points(); ++point, move_on(panels, outputs.pitch)) {
        Row rows[kTileDepth];
        for (int64_t i = 0; i < channels.size(); ++i) rows[i] = {inputs.row(point, 0) + i, sums.row(point, i)};
        multiply_rows({rows, size_t(channels.size())}, panels, {{&run, 1}, inputs.width, nullptr, first > tiles.begin});
      }
    }
    const int64_t size = channels.size() * sums.width;
    float *by_tap = scratch<FilterSums>(window.taps() * size), *taps[kPoints * kPoints];
    for (int64_t tap = 0; tap < window.taps(); ++tap) taps[tap] = by_tap + tap * size;
    if (!scheme.collect_filters(sums.data, sums.pitch, size, nullptr, false, taps)) is_finite = false;
    for (int64_t i = 0; i < channels.size(); ++i) {
      if (has_faint_tap(taps, window.taps(), i * sums.width, columns.size())) is_uneven[channels.begin + i] = true;
    }
    store_filters(by_tap, window.taps(), channels, columns, own);
  };
  in_filter_blocks(result, window.taps(), blocks_of({0, input.columns}, kTileDepth), blocks_of({0, gradient.columns}, kTileColumns),
                   shared.count(), gradient.rows, sum_block);
  if (!is_finite || std::count(is_uneven.begin(), is_uneven.end(), true) * kChannelsPerPlainOne > input.columns) return false;
  for (int64_t channel = 0; channel < input.columns; ++channel) {
    if (is_uneven[channel]) redo_plainly(window, input, gradient, result, channel);
  }
  return true;
}

}  // namespace opweave
