// Direct calls: a kernel looks at an operator's sizes and settings once, and is then called with pointers alone.
#pragma once

#include <ATen/core/stack.h>

#include <functional>

#include "tensors.h"

namespace opweave {

struct Layout {
  static Layout of(const Tensor& tensor) { return {tensor.scalar_type(), tensor.sizes(), tensor.strides()}; }

  int64_t numel() const { return c10::multiply_integers(sizes); }

  // Strides that no element depends on are ignored.
  bool walks_like(const Layout& other) const {
    if (dtype != other.dtype || sizes != other.sizes) return false;
    for (size_t dim = 0; dim < sizes.size(); ++dim) {
      if (sizes[dim] > 1 && strides[dim] != other.strides[dim]) return numel() == 0;
    }
    return true;
  }

  bool has_adjacent_columns() const { return strides.back() == 1 || sizes.back() == 1; }

  c10::ScalarType dtype;
  Sizes sizes, strides;
};

struct CallSite {
  const torch::jit::Stack& arguments;  // With gaps for the tensors.
  std::vector<Layout> tensors;         // The operands in order, and then the results.
  std::vector<int> firsts;             // By argument: its first tensor, or -1.
  int first_result;
};

// It takes the first element of each of the site's tensors. A kernel that cannot serve a site returns an empty one.
using DirectCall = std::function<void(char* const* data)>;

// A share of a chain's rows. Each of its operators has a multiple of `rows`, so all cut at the same places.
struct Tile {
  int64_t index, count, rows;

  int64_t begin(int64_t own_rows) const { return own_rows / rows * (rows * index / count); }
  int64_t end(int64_t own_rows) const { return Tile{index + 1, count, rows}.begin(own_rows); }
};

// A direct call in tiles, which may run side by side between `open` and `finish`. rows.py says what its rows are.
struct TiledCall {
  virtual ~TiledCall() = default;
  virtual int64_t rows() const = 0;
  virtual void open(int64_t /*tiles*/) {}
  virtual void run(char* const* data, const Tile&) = 0;
  virtual void finish(char* const* /*data*/) {}
};

}  // namespace opweave
