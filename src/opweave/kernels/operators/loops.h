// Calls a generated loop. ir/loops.py describes the arguments, and kernels/loops/machine_code.py the header.
#pragma once

#include <bit>

#include "direct.h"

namespace opweave {

class LoopCall {
 public:
  LoopCall(const std::vector<Layout>& tensors, Sizes header, Sizes sizes, Sizes strides, Sizes integers,
           at::ArrayRef<double> floats, std::string_view error)
      : error_(error) {
    const size_t count = tensors.size();
    TORCH_CHECK(count <= kMostLoopTensors && header.size() == kFacts + count && sizes.size() >= 2 &&
                    strides.size() == sizes.size() * count,
                "a malformed loop");
    nest_ = {reinterpret_cast<LoopCode>(header[0]),
             header[1] != 0,
             header[2],
             header[3],
             sizes.vec(),
             strides.vec(),
             integers.vec()};
    for (double number : floats) nest_.numbers.push_back(std::bit_cast<int64_t>(number));
    for (size_t slot = 0; slot < count; ++slot) {
      const auto type = static_cast<TotalType>(header[kFacts + slot]);
      const bool is_total = type != TotalType::kNone;
      if (is_total) nest_.totals.push_back({static_cast<int64_t>(slot), tensors[slot].numel(), type});
      const int64_t element_bytes = is_total ? sizeof(double) : c10::elementSize(tensors[slot].dtype);
      for (size_t dim = 0; dim < sizes.size(); ++dim) nest_.strides[dim * count + slot] *= element_bytes;
    }
  }

  void operator()(char* const* data) const {
    const std::optional<int64_t> rejected = run_loop(nest_, data);
    if (!rejected) return;
    std::string message = error_;
    if (const size_t gap = message.find("{}"); gap != std::string::npos) {
      message.replace(gap, 2, std::to_string(*rejected));
    }
    TORCH_CHECK_INDEX(false, message);
  }

  const LoopNest& nest() const { return nest_; }

 private:
  static constexpr size_t kFacts = 4;

  LoopNest nest_;
  std::string error_;
};

inline LoopCall loop_at(const CallSite& site) {
  const auto& given = site.arguments;
  return LoopCall(site.tensors, given[2].toIntVector(), given[3].toIntVector(), given[4].toIntVector(),
                  given[5].toIntVector(), given[6].toDoubleVector(), given[7].toStringView());
}

inline DirectCall direct_loop(const CallSite& site) { return loop_at(site); }

class TiledLoop final : public TiledCall {
 public:
  explicit TiledLoop(const CallSite& site) : nest_(loop_at(site).nest()), pitch_(totals_pitch(nest_)) {
    rows_ = c10::multiply_integers(nest_.sizes.begin(), nest_.sizes.end() - 1);
    TORCH_CHECK(rows_ > 1 || !nest_.needs_whole_rows, "a loop cannot run in tiles");
    if (rows_ == 1) rows_ = nest_.sizes.back();
  }

  int64_t rows() const override { return rows_; }
  void open(int64_t tiles) override { sums_.resize((tiles_ = tiles) * pitch_); }
  void finish(char* const* data) override { finish_totals(nest_, data, sums_.data(), tiles_); }

  void run(char* const* data, const Tile& tile) override {
    run_loop_part(nest_, data, tile.begin(rows_), tile.end(rows_), sums_.data() + tile.index * pitch_);
  }

 private:
  const LoopNest nest_;
  const int64_t pitch_;
  int64_t rows_, tiles_ = 0;
  std::vector<double> sums_;  // Each tile writes its own stretch.
};

inline void call_loop(at::TensorList read, at::TensorList written, Sizes header, Sizes sizes, Sizes strides,
                      Sizes integers, at::ArrayRef<double> floats, std::string_view error) {
  std::vector<Layout> layouts;
  std::vector<char*> data;
  for (at::TensorList tensors : {read, written}) {
    for (const Tensor& tensor : tensors) {
      layouts.push_back(Layout::of(tensor));
      data.push_back(static_cast<char*>(const_cast<void*>(tensor.const_data_ptr())));
    }
  }
  LoopCall(layouts, header, sizes, strides, integers, floats, error)(data.data());
}

}  // namespace opweave
