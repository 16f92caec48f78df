// Attention for a block of queries at a time, so that its scores never leave the cache (Dao et al., 2022).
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

inline Matrix rows_in(const Matrix& matrix, Range range) {
  return {matrix.row(range.begin), range.size(), matrix.columns, matrix.row_stride, matrix.column_stride};
}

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

inline void add_product(Workspace& memory, const Matrix& left, const Matrix& right, const Matrix& sums) {
  const auto panels = panels_over(memory.take(right.rows, right.columns).data, right.rows, 0, right.columns);
  pack(lines_of(right), panels);
  multiply_panels(left, panels, sums, true);
}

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
    values = product(memory, rows_in(seen.keys, keys), query);
    const Matrix scores = values;
    const float scale = attention.scale;
    for (int64_t key = keys.begin; key < keys.end; ++key) {
      float* line = scores.row(key - keys.begin);
      const int earliest = attention.is_causal ? key - queries.begin : 0;
      for (int at = 0; at < scores.row_stride; at += kLanes) {
        const Vec score = load(line + at) * scale + (mask.data ? load(mask.row(key) + at) : Vec{});
        store(line + at, lane_numbers(kEveryLane) < earliest - at ? splat(-INFINITY) : score);
      }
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
      Workspace memory(2 * keys * depth + kPanelColumns * (3 * keys + 6 * depth + 1));
      const int64_t sample = task / heads, head = task % heads;
      const Matrix key = memory.copy_of(attention.key.at(sample, head)),
                   value = memory.copy_of(attention.value.at(sample, head));
      if (!is_finite(value) || !body(memory, sample, head, KeysAndValues{key, value, largest_magnitude(key)}))
        is_good = false;
    }
  });
  return is_good;
}

// Turns scores into weights that still lack their divisor, and writes its reciprocal and logarithm.
inline void weigh(const Scores& scores, const Matrix& factors, const Matrix& log_sums) {
  const Matrix lines = scores.values;
  for (int64_t at = 0; at < lines.columns; at += kLanes) {
    Vec largest = splat(-INFINITY), sum{};
    for (int64_t key = 0; key < lines.rows; ++key) {
      const Vec score = load(lines.row(key) + at);
      largest = score > largest ? score : largest;
    }
    largest = largest == -INFINITY ? Vec{} : largest;  // A query that sees no key gets zeros.
    for (int64_t key = 0; key < lines.rows; ++key) {
      const Vec weight = exp_of_negative(load(lines.row(key) + at) - largest);
      sum += weight;
      store(lines.row(key) + at, weight);
    }
    sum = sum == 0 ? splat(1) : sum;
    store(factors.data + at, 1 / sum);
    for (int64_t lane = 0; lane < std::min<int64_t>(kLanes, lines.columns - at); ++lane) {
      *log_sums.row(at + lane) = largest[lane] + std::log(sum[lane]);
    }
  }
}

bool attend(const Attention& attention, const Heads& output, const Heads& log_sums) {
  const auto blocks = blocks_of({0, attention.query.first.rows}, kPanelColumns);
  return each_head(attention, [&](const Workspace& rest, int64_t sample, int64_t shared, const KeysAndValues& seen) {
    for (int64_t head = shared * attention.group; head < (shared + 1) * attention.group; ++head) {
      for (Range queries : blocks) {
        Workspace memory = rest;
        const Scores scores(attention, memory, seen, sample, head, queries);
        if (!scores.are_moderate) return false;
        const Matrix factors = memory.take(1, queries.size());
        weigh(scores, factors, rows_in(log_sums.at(sample, head), queries));
        const Matrix result = product(memory, rows_in(seen.values, scores.keys).transposed(), scores.values);
        for (int64_t row = 0; row < result.rows; ++row) {
          for (int64_t at = 0; at < result.columns; at += kLanes) {
            store(result.row(row) + at, load(result.row(row) + at) * load(factors.data + at));
          }
        }
        if (!is_finite(result)) return false;
        copy_transposed(result, rows_in(output.at(sample, head), queries));
      }
    }
    return true;
  });
}

// Turns scores into the weights that the values got, and `slopes` from those weights' gradient into the scores'.
inline void differentiate(const Scores& scores, float scale, const Matrix& log_sums, const Matrix& gradient,
                          const Matrix& output, const Matrix slopes) {
  const Matrix lines = scores.values;
  for (int64_t at = 0; at < lines.columns; at += kLanes) {
    Vec mean_slope{}, log_sum = splat(INFINITY);  // Which gives lanes without a query no weight.
    for (int64_t row = 0; row < output.rows; ++row)
      mean_slope += load(gradient.row(row) + at) * load(output.row(row) + at);
    for (int64_t lane = 0; lane < std::min<int64_t>(kLanes, lines.columns - at); ++lane)
      log_sum[lane] = *log_sums.row(at + lane);
    for (int64_t key = 0; key < lines.rows; ++key) {
      const Vec weight = exp_of_negative(load(lines.row(key) + at) - log_sum);
      store(lines.row(key) + at, weight);
      store(slopes.row(key) + at, weight * scale * (load(slopes.row(key) + at) - mean_slope));
    }
  }
}

bool attend_backward(const Attention& attention, const Heads& gradient, const Heads& output, const Heads& log_sums,
                     const Heads& of_query, const Heads& of_key, const Heads& of_value) {
  const auto blocks = blocks_of({0, attention.query.first.rows}, kPanelColumns);
  return each_head(attention, [&](const Workspace& rest, int64_t sample, int64_t shared, const KeysAndValues& seen) {
    const Matrix key_sums = of_key.at(sample, shared), value_sums = of_value.at(sample, shared);
    for (const Matrix& sums : {key_sums, value_sums}) {
      for (int64_t row = 0; row < sums.rows; ++row) std::fill_n(sums.row(row), sums.columns, 0.f);
    }
    for (int64_t head = shared * attention.group; head < (shared + 1) * attention.group; ++head) {
      for (Range queries : blocks) {
        Workspace memory = rest;
        auto own = [&](const Heads& heads) { return rows_in(heads.at(sample, head), queries); };
        const Scores scores(attention, memory, seen, sample, head, queries);
        if (!scores.are_moderate) return false;
        const Matrix after = memory.copy_of(own(gradient).transposed());
        const Matrix slopes = product(memory, rows_in(seen.values, scores.keys), after);
        differentiate(scores, attention.scale, own(log_sums), after, memory.copy_of(own(output).transposed()), slopes);
        add_product(memory, scores.values, own(gradient), rows_in(value_sums, scores.keys));
        add_product(memory, slopes, own(attention.query), rows_in(key_sums, scores.keys));
        const Matrix result = product(memory, rows_in(seen.keys, scores.keys).transposed(), slopes);
        if (!is_finite(result)) return false;
        copy_transposed(result, own(of_query));
      }
    }
    return true;
  });
}

}  // namespace opweave
