// Attention as PyTorch's fused kernel does it: the forward pass keeps the logarithm of each query's divisor.
#pragma once

#include "scores.h"

namespace opweave {

// Turns scores into weights that still lack their divisor, and writes its reciprocal and logarithm.
inline void weigh(const Scores& scores, const Matrix& factors, const Matrix& log_sums) {
  for (int64_t at = 0; at < scores.values.columns; at += kLanes) {
    const Weights weights(scores.values, at);
    store(factors.data + at, 1 / weights.sum);
    for (int64_t lane = 0; lane < std::min<int64_t>(kLanes, scores.values.columns - at); ++lane) {
      *log_sums.row(at + lane) = weights.largest[lane] + std::log(weights.sum[lane]);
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
        const Matrix values = rows_in(seen.values, scores.keys), own = rows_in(output.at(sample, head), queries);
        if (!write_by_query(memory, values, scores.values, factors.data, own)) return false;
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
  return each_head(attention, [&](Workspace& rest, int64_t sample, int64_t shared, const KeysAndValues& seen) {
    SumOverQueries key_sums(rest, of_key.at(sample, shared)), value_sums(rest, of_value.at(sample, shared));
    for (int64_t head = shared * attention.group; head < (shared + 1) * attention.group; ++head) {
      for (Range queries : blocks) {
        Workspace memory = rest;
        auto own = [&](const Heads& heads) { return rows_in(heads.at(sample, head), queries); };
        const Scores scores(attention, memory, seen, sample, head, queries);
        if (!scores.are_moderate) return false;
        const Matrix after = memory.copy_of(own(gradient).transposed());
        const Matrix slopes = product(memory, rows_in(seen.values, scores.keys), after);
        differentiate(scores, attention.scale, own(log_sums), after, memory.copy_of(own(output).transposed()), slopes);
        value_sums.add(scores.values, scores.keys, gradient.at(sample, head), queries);
        key_sums.add(slopes, scores.keys, attention.query.at(sample, head), queries);
        if (!write_by_query(memory, rows_in(seen.keys, scores.keys), slopes, nullptr, own(of_query))) return false;
      }
    }
    return true;
  });
}

}  // namespace opweave
