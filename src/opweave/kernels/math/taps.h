// Which of a convolution's taps reach which pixels, along one axis.
#pragma once

#include <vector>

#include "blocks.h"
#include "kernels.h"

namespace opweave::OPWEAVE_PRECISION {

// For each target coordinate: the source coordinate of its first tap, and its kind. Coordinates of one kind have the
// same taps at the same distances. Borders make kinds, and so does a stride on the way to the input.
struct Reach {
  struct Tap {
    int64_t number, distance;
    bool operator==(const Tap&) const = default;
  };

  Reach(const Window::Axis& axis, Towards towards)
      : targets(towards == Towards::kOutput ? axis.output : axis.input),
        sources(towards == Towards::kOutput ? axis.input : axis.output) {
    std::vector<Tap> taps;
    for (int64_t target = 0; target < targets; ++target) {
      taps.clear();
      start.push_back(0);
      for (int64_t tap = 0; tap < axis.kernel; ++tap) {
        const int64_t shift = tap * axis.dilation - axis.padding;
        if (towards == Towards::kInput && (target - shift) % axis.stride != 0) continue;
        const int64_t source =
            towards == Towards::kOutput ? target * axis.stride + shift : (target - shift) / axis.stride;
        if (source < 0 || source >= sources) continue;
        if (taps.empty()) start.back() = source;
        taps.push_back({tap, source - start.back()});
      }
      kind.push_back(std::find(kinds.begin(), kinds.end(), taps) - kinds.begin());
      if (kind.back() == std::ssize(kinds)) kinds.push_back(taps);
    }
  }

  int64_t targets, sources;
  std::vector<int64_t> start, kind;
  std::vector<std::vector<Tap>> kinds;
};

// Sorts the target's pixels by the taps that reach them, since pixels that are computed together must share those.
class PixelSorter {
 public:
  PixelSorter(const Window& window, Towards towards, const Matrix& source, const Matrix& target)
      : down_(window.y, towards), across_(window.x, towards), source_(source), target_(target) {
    for (const auto& down : down_.kinds) {
      for (const auto& across : across_.kinds) {
        auto& taps = taps_.emplace_back();
        for (auto y : down) {
          for (auto x : across) {
            taps.push_back({y.number * window.x.kernel + x.number,
                            (y.distance * across_.sources + x.distance) * source.row_stride});
          }
        }
      }
    }
  }

  int64_t width() const { return across_.targets; }
  int64_t lines() const { return target_.rows / width(); }

  // Calls `body(rows, taps)` through some lines, about `pixels` at a time. A tap's distance is in values.
  template <typename Body>
  void each_kind(Range lines, int64_t pixels, Body body) const {
    static thread_local std::vector<std::vector<Row>> kept;
    auto& by_kind = kept;
    by_kind.resize(std::max(by_kind.size(), taps_.size()));
    for (auto& rows : by_kind) rows.clear();  // A call that ran out of memory has left pointers to its tensors.
    for (int64_t line = lines.begin; line < lines.end;) {
      for (const int64_t end = std::min(line + ceil_div(pixels, width()), lines.end); line < end; ++line) {
        const int64_t y = line % down_.targets, first = line / down_.targets * down_.sources + down_.start[y];
        for (int64_t x = 0; x < width(); ++x) {
          by_kind[down_.kind[y] * across_.kinds.size() + across_.kind[x]].push_back(
              {source_.row(first * across_.sources + across_.start[x]), target_.row(line * width() + x)});
        }
      }
      for (size_t kind = 0; kind < taps_.size(); ++kind) {
        if (!by_kind[kind].empty()) body(std::span<const Row>(by_kind[kind]), taps_[kind]);
        by_kind[kind].clear();
      }
    }
  }

 private:
  Reach down_, across_;
  Matrix source_, target_;
  std::vector<std::vector<Reach::Tap>> taps_;  // By kind.
};

// The output coordinates at which a tap lies inside the input.
inline Range outputs_reached(const Window::Axis& axis, int64_t tap) {
  const int64_t shift = tap * axis.dilation - axis.padding;
  auto first_from = [&](int64_t input) {
    return std::min(ceil_div(std::max<int64_t>(input - shift, 0), axis.stride), axis.output);
  };
  return {first_from(0), first_from(axis.input)};
}

// The input pixel under a tap, for the first pixel of one line of the output. Lines are counted through the batch.
inline int64_t pixel_under(const Window& window, int64_t line, int64_t tap_y, int64_t tap_x) {
  const auto &y = window.y, &x = window.x;
  const int64_t row = line / y.output * y.input + line % y.output * y.stride + tap_y * y.dilation - y.padding;
  return row * x.input + tap_x * x.dilation - x.padding;
}

}  // namespace opweave::OPWEAVE_PRECISION
