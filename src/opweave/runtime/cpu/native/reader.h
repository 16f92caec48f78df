// Reads the stream of integers in which Python describes a program or a plan.
#pragma once

#include <cstdint>
#include <vector>

namespace opweave {

class Reader {
 public:
  explicit Reader(std::vector<int64_t> words) : words_(std::move(words)) {}

  int64_t next() { return words_.at(position_++); }

  size_t position() const { return position_; }
  void seek(size_t position) { position_ = position; }
  void overwrite(size_t position, int64_t word) { words_.at(position) = word; }

  // A length, then that many values.
  template <typename T = int64_t>
  std::vector<T> list() {
    std::vector<T> values(next());
    for (auto& value : values) value = static_cast<T>(next());
    return values;
  }

 private:
  std::vector<int64_t> words_;
  size_t position_ = 0;
};

}  // namespace opweave
