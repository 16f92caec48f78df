// Attention's scores for a block of queries at a time, so that they never leave the cache (Dao et al., 2022).
//
// The scores are kept transposed, a line for each key and a lane for each query. So softmax needs no sum across lanes,
// and the scores are already the panel that the next product reads. The backward pass computes them again.
// Weakness: threads share heads, not queries, and a block holds its scores for all keys.
#pragma once

#include <atomic>
#include <cmath>

#include "functions.h"
#include "products.h"

namespace opweave {

// The backward pass takes exp(score - log_sum), where `log_sum` may come from PyTorch's forward kernel. Its scores
// round otherwise than ours, and exp would magnify the difference between huge ones without bound.
constexpr float kLargestScoreTerm = 1024;

// Hands out parts of one thread's scratch memory.
class Workspace {
 public:
  explicit Workspace(int64_t floats) : next_(scratch<Workspace>(floats)) {}

  Matrix take(int64_t rows, int64_t columns) {
    const int64_t width = whole_vectors(columns);
    return {std::exchange(next_, next_ + rows * width), rows, columns, width, 1};
  }

  Matrix copy_of(const Matrix& matrix) {
    const Matrix copy = take(matrix.rows, matrix.columns);
    const Panel panel{copy.data, 0, copy.columns};
    pack(lines_of(matrix), {&panel, 1});
    return copy;
  }

 private:
  float* next_;
};

// Of a matrix from a workspace. NaN if it has any, whose bits are the largest of all as a whole number.
__attribute__((noinline)) inline float largest_magnitude(const Matrix& matrix) {
  auto larger = [](Vec a, Vec b) { return Vec(Ints(a) > Ints(b) ? Ints(a) : Ints(b)); };
  Vec largest{};
  for (int64_t at = 0; at < matrix.rows * matrix.row_stride; at += kLanes)
    largest = larger(largest, magnitude(load(matrix.data + at)));
  return across_lanes(largest, larger)[0];
}

inline bool is_finite(const Matrix& matrix) { return std::isfinite(largest_magnitude(matrix)); }

// A head's keys and values, in a workspace.
struct KeysAndValues {
  Matrix keys, values;
  float largest_key;
};

__attribute__((noinline)) inline void multiply_panels(const Matrix& left, std::span<const Panel> panels,
                                                      const Matrix& result, bool accumulates) {
  const Run run{0, 0, left.columns};
  multiply_range(left, result, {0, left.rows}, panels, {{&run, 1}, left.column_stride, nullptr, accumulates});
}

// `right` is from a workspace, and no wider than a panel.
inline Matrix product(Workspace& memory, const Matrix& left, const Matrix& right) {
  const Matrix result = memory.take(left.rows, right.columns);
  const Panel panel{right.data, 0, right.row_stride};
  multiply_panels(left, {&panel, 1}, result, false);
  return result;
}

// The gradient of the keys or of the values: the sum over blocks of queries of lines * those queries' rows. Narrow
// blocks wait for each other, since a product of few terms spends its time on loading and storing the sums.
class SumOverQueries {
 public:
  static constexpr int64_t kQueries = 64;

  SumOverQueries(Workspace& memory, const Matrix& sums)
      : sums_(sums), waiting_(memory.take(sums.rows, kQueries + kLanes)), packed_(memory.take(kQueries, sums.columns)) {
    for (int64_t row = 0; row < sums.rows; ++row) std::fill_n(sums.row(row), sums.columns, 0.f);
  }

  // The blocks of one `by_query` come in order.
  void add(const Matrix lines, Range keys, const Matrix& by_query, Range queries) {
    if (kPanelColumns >= kQueries) return add_product(lines, rows_in(by_query, queries), keys);
    if (!count_) keys_ = keys;
    keys_ = {std::min(keys_.begin, keys.begin), std::max(keys_.end, keys.end)};
    const Matrix own = columns_in(waiting_, {count_, count_ + lines.columns});
    for (int64_t at = 0; at < lines.columns; at += kLanes) {
      for (int64_t key = 0; key < own.rows; ++key) {
        const bool is_seen = key >= keys.begin && key < keys.end;
        store(own.row(key) + at, is_seen ? load(lines.row(key - keys.begin) + at) : Vec{});
      }
    }
    count_ += lines.columns;
    if (count_ + kPanelColumns <= kQueries && queries.end < by_query.rows) return;
    const Matrix all = columns_in(rows_in(waiting_, keys_), {0, count_});
    add_product(all, rows_in(by_query, {queries.end - std::exchange(count_, 0), queries.end}), keys_);
  }

 private:
  void add_product(const Matrix& left, const Matrix& right, Range keys) const {
    const auto panels = panels_over(packed_.data, right.rows, 0, right.columns);
    pack(lines_of(right), panels);
    multiply_panels(left, panels, rows_in(sums_, keys), true);
  }

  Matrix sums_, waiting_, packed_;
  Range keys_{};
  int64_t count_ = 0;
};

// The scaled and masked scores of some queries, for the keys that any of them can see.
struct Scores {
  Scores(const Attention& attention, Workspace& memory, const KeysAndValues& seen, int64_t sample, int64_t head,
         Range queries)
      : keys{0, attention.is_causal ? std::min(queries.end, seen.keys.rows) : seen.keys.rows} {
    auto transposed = [&](const Heads& heads) {
      return memory.copy_of(rows_in(heads.at(sample, head), queries).transposed());
    };
    const Matrix mask = attention.mask.first.data ? transposed(attention.mask) : Matrix{};
    while (mask.data && keys.size() > 1 && is_hidden(mask, keys.end - 1)) --keys.end;
    while (mask.data && keys.size() > 1 && is_hidden(mask, keys.begin)) ++keys.begin;
    const Matrix query = transposed(attention.query);
    are_moderate = largest_magnitude(query) * seen.largest_key * std::abs(attention.scale) <= kLargestScoreTerm;
    const float scale = attention.scale;
    for (int64_t at = 0; at < query.rows * query.row_stride; at += kLanes)
      store(query.data + at, load(query.data + at) * scale);
    values = product(memory, rows_in(seen.keys, keys), query);
    const Matrix scores = values;
    const Range seen_keys = keys;
    for (int64_t key = seen_keys.begin; mask.data && key < seen_keys.end; ++key) {
      float* line = scores.row(key - seen_keys.begin);
      for (int at = 0; at < scores.row_stride; at += kLanes)
        store(line + at, load(line + at) + load(mask.row(key) + at));
    }
    for (int64_t key = std::max(seen_keys.begin, queries.begin); attention.is_causal && key < seen_keys.end; ++key) {
      std::fill_n(scores.row(key - seen_keys.begin), key - queries.begin, -INFINITY);
    }
  }

  static bool is_hidden(const Matrix& mask, int64_t key) {
    Vec seen{};
    along_row(mask.columns, [&](int64_t at, First lanes) {
      seen = lanes.lanes() & (load(mask.row(key) + at) != -INFINITY) ? splat(1) : seen;
    });
    return sum_of_lanes(seen)[0] == 0;
  }

  Range keys;
  Matrix values;
  bool are_moderate;
};

// Calls `body(memory, sample, head of the keys, keys and values)` for each head of the keys. Returns whether all did
// well.
template <typename Body>
bool each_head(const Attention& attention, Body body) {
  const int64_t heads = attention.heads / attention.group, keys = attention.key.first.rows;
  const int64_t depth = whole_vectors(std::max(attention.key.first.columns, attention.value.first.columns));
  std::atomic<bool> is_good = true;
  in_parallel(attention.batch * heads, attention.query.first.rows * keys, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t for_sums = 2 * (SumOverQueries::kQueries + kLanes) * (keys + depth);
      Workspace memory(2 * keys * depth + for_sums + kPanelColumns * (4 * keys + 6 * depth + 4 * kLanes));
      const int64_t sample = task / heads, head = task % heads;
      const Matrix key = memory.copy_of(attention.key.at(sample, head)),
                   value = memory.copy_of(attention.value.at(sample, head));
      if (!is_finite(value) || !body(memory, sample, head, KeysAndValues{key, value, largest_magnitude(key)}))
        is_good = false;
    }
  });
  return is_good;
}

// Turns the scores of `kLanes` queries into weights that still lack their divisor. A query that sees no key gets zeros.
struct Weights {
  Weights(const Matrix lines, int64_t at) {
    largest = splat(-INFINITY);
    for (int64_t key = 0; key < lines.rows; ++key) {
      const Vec score = load(lines.row(key) + at);
      largest = score > largest ? score : largest;
    }
    largest = largest == -INFINITY ? Vec{} : largest;
    const Vec shift = largest;
    Vec total{};
#pragma GCC unroll 2
    for (int64_t key = 0; key < lines.rows; ++key) {
      const Vec weight = exp_of_negative(load(lines.row(key) + at) - shift);
      total += weight;
      store(lines.row(key) + at, weight);
    }
    is_blind = total == 0;
    sum = is_blind ? splat(1) : total;
  }

  Vec largest, sum;
  Ints is_blind;
};

// Writes (left' * lines)', with each query's row multiplied by its factor, if there are any. False unless it is finite.
inline bool write_by_query(Workspace& memory, const Matrix& left, const Matrix& lines, const float* factors,
                           const Matrix& target) {
  const Matrix result = product(memory, left.transposed(), lines);
  for (int64_t row = 0; factors && row < result.rows; ++row) {
    for (int64_t at = 0; at < result.columns; at += kLanes) {
      store(result.row(row) + at, load(result.row(row) + at) * load(factors + at));
    }
  }
  copy_transposed(result, target);
  return is_finite(result);
}

}  // namespace opweave
