// Interprets a chain of element-wise operations a block at a time, so that its intermediate values never leave the
// first-level cache. That gives most of what generated code would, with no compiler to wait for.
//
// Slots are numbered: sources, constants, then registers. The code is the number of registers, the slot that each
// target receives, and then (operation, register, four slots) per step. Targets are stored after a block's last step,
// so one may be the same memory as a source.
#pragma once

#include <vector>

#include "../parallel.h"
#include "functions.h"
#include "kernels.h"

namespace opweave {

enum Operation {
  kCopy,
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kIfAtMost,
  kIfBelow,
  kExp,
  kTanh,
  kSigmoid,
  kGelu,
  kGeluSlope
};
constexpr int64_t kStepWords = 6, kBlock = 256;

struct Slot {
  float* data;
  int64_t step;  // 0 for one vector that stands for all.
};

inline void run_step(const int64_t* words, const Slot* slots, float* target, int64_t count) {
  const Slot a = slots[words[2]], b = slots[words[3]], c = slots[words[4]], d = slots[words[5]];
  auto apply = [&](auto function) {
    const float *first = a.data, *second = b.data, *third = c.data, *fourth = d.data;
    for (int64_t at = 0; at < count; at += kLanes) {
      store(target + at, function(load(first), load(second), load(third), load(fourth)));
      first += a.step, second += b.step, third += c.step, fourth += d.step;
    }
  };
  switch (words[0]) {
    case kCopy:
      return apply([](Vec x, Vec, Vec, Vec) { return x; });
    case kAdd:
      return apply([](Vec x, Vec y, Vec, Vec) { return x + y; });
    case kSubtract:
      return apply([](Vec x, Vec y, Vec, Vec) { return x - y; });
    case kMultiply:
      return apply([](Vec x, Vec y, Vec, Vec) { return x * y; });
    case kDivide:
      return apply([](Vec x, Vec y, Vec, Vec) { return x / y; });
    case kIfAtMost:
      return apply([](Vec x, Vec limit, Vec then, Vec otherwise) { return x <= limit ? then : otherwise; });
    case kIfBelow:
      return apply([](Vec x, Vec limit, Vec then, Vec otherwise) { return x < limit ? then : otherwise; });
    case kExp:
      return apply([](Vec x, Vec, Vec, Vec) { return exp(x); });
    case kTanh:
      return apply([](Vec x, Vec, Vec, Vec) { return tanh(x); });
    case kSigmoid:
      return apply([](Vec x, Vec, Vec, Vec) { return sigmoid(x); });
    case kGelu:
      return apply([](Vec x, Vec, Vec, Vec) { return x * Normal(x).below; });
    case kGeluSlope:
      return apply([](Vec x, Vec, Vec, Vec) { return Normal(x).below + x * Normal(x).density; });
  }
}

// A view's elements, in the order of `sizes`.
class Cursor {
 public:
  Cursor(std::span<const int64_t> sizes, const View& view) : sizes_(sizes), view_(view) {
    int64_t expected = 1;
    for (size_t dim = sizes.size(); dim-- > 0; expected *= sizes[dim]) dense_ = dense_ && view.strides[dim] == expected;
  }

  // Null unless the block can be used where it lies.
  float* in_place(int64_t first, int64_t count) const {
    return dense_ && count % kLanes == 0 ? view_.data + first : nullptr;
  }

  template <bool Reads>
  void move(int64_t first, int64_t count, float* block) const {
    const int64_t width = sizes_.back(), last = sizes_.size() - 1;
    const bool repeats = view_.strides[last] == 0;
    int64_t line = first / width, at = first - line * width;
    for (; count > 0; ++line, at = 0) {
      float* memory = view_.data + (repeats ? 0 : at);
      int64_t rest = line;
      for (int64_t dim = last - 1; dim > 0; rest /= sizes_[dim--]) memory += rest % sizes_[dim] * view_.strides[dim];
      memory += rest * view_.strides[0];
      const int64_t length = std::min(count, width - at);
      for (int64_t i = 0; i < length; i += kLanes) {
        const First lanes(length - i);
        if constexpr (Reads) lanes.store(block + i, repeats ? splat(*memory) : lanes.load(memory + i));
        if constexpr (!Reads) lanes.store(memory + i, lanes.load(block + i));
      }
      block += length, count -= length;
    }
  }

 private:
  std::span<const int64_t> sizes_;
  View view_;
  bool dense_ = true;
};

struct Registers;

void evaluate(std::span<const int64_t> sizes, std::span<const View> sources, std::span<const View> targets,
              std::span<const int64_t> code, std::span<const double> constants) {
  int64_t elements = 1;
  for (int64_t size : sizes) elements *= size;
  std::vector<Cursor> cursors;
  for (auto views : {sources, targets}) {
    for (const View& view : views) cursors.emplace_back(sizes, view);
  }
  const size_t slot_count = sources.size() + constants.size() + code[0];
  const auto stored = code.subspan(1, targets.size()), steps = code.subspan(1 + targets.size());
  const int64_t* last_step = &steps[steps.size() - kStepWords];
  const size_t last_target = std::find(stored.begin(), stored.end(), last_step[1]) - stored.begin();
  in_parallel(
      ceil_div(elements, kBlock), kBlock * (1 + steps.size() / kStepWords / 4), [&](int64_t begin, int64_t end) {
        float* memory = scratch<Registers>(slot_count * kBlock);
        std::vector<Slot> slots(slot_count);
        for (size_t i = 0; i < slot_count; ++i) slots[i] = {memory + i * kBlock, kLanes};
        for (size_t i = 0; i < constants.size(); ++i) {
          store(slots[sources.size() + i].data, splat(constants[i]));
          slots[sources.size() + i].step = 0;
        }
        for (int64_t first = begin * kBlock; first < std::min(end * kBlock, elements); first += kBlock) {
          const int64_t count = std::min(kBlock, elements - first);
          for (size_t i = 0; i < sources.size(); ++i) {
            if ((slots[i].data = cursors[i].in_place(first, count))) continue;
            cursors[i].move<true>(first, count, slots[i].data = memory + i * kBlock);
          }
          float* direct =
              last_target < targets.size() ? cursors[sources.size() + last_target].in_place(first, count) : nullptr;
          for (const int64_t* step = steps.data(); step <= last_step; step += kStepWords) {
            run_step(step, slots.data(), step == last_step && direct ? direct : slots[step[1]].data, count);
          }
          for (size_t i = 0; i < targets.size(); ++i) {
            if (i != last_target || !direct)
              cursors[sources.size() + i].move<false>(first, count, slots[stored[i]].data);
          }
        }
      });
}

}  // namespace opweave
