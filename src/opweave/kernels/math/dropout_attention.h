// Attention with dropout, which eager runs as separate operators. Only the mask of its draws is kept for the backward
// pass, which takes the softmax again. So a row that is masked by huge numbers gets eager's gradient too.
#pragma once

#include "scores.h"

namespace opweave {

// The draws for a block of queries, with a lane for each query. A word has the bytes of four keys.
class Kept {
 public:
  Kept(const Attention& attention, const Dropout& dropout, Workspace& memory, int64_t sample, int64_t head,
       Range queries, Range keys)
      : factor_(splat(dropout.factor)) {
    const int64_t all_queries = attention.query.first.rows, all_keys = attention.key.first.rows;
    const bool* first = dropout.kept + ((sample * attention.heads + head) * all_queries + queries.begin) * all_keys;
    const Matrix by_query = memory.take(queries.size(), ceil_div(keys.size(), 4));
    for (int64_t row = 0; row < queries.size(); ++row) {
      std::memcpy(by_query.row(row), first + row * all_keys + keys.begin, keys.size());
    }
    words_ = memory.copy_of(by_query.transposed());
  }

  // The dropout's factor, or 0. `key` counts from the first that the block sees.
  OPWEAVE_INLINE Vec factors(int64_t key, int64_t at) const {
    const Ints bit = Ints(load(words_.row(key >> 2) + at)) & 1 << 8 * (key & 3);
    return bit == 0 ? Vec{} : factor_;
  }

 private:
  Vec factor_;
  Matrix words_;
};

// Such a query gets zeros from PyTorch's safe softmax, but NaN from the plain one.
inline bool has_a_blind_query(const Weights& weights, int64_t queries) {
  return sum_of_lanes(First(queries).lanes() & weights.is_blind ? splat(1) : Vec{})[0] > 0;
}

bool attend(const Attention& attention, const Dropout& dropout, const Heads& output) {
  const auto blocks = blocks_of({0, attention.query.first.rows}, kPanelColumns);
  return each_head(attention, [&](const Workspace& rest, int64_t sample, int64_t head, const KeysAndValues& seen) {
    for (Range queries : blocks) {
      Workspace memory = rest;
      const Scores scores(attention, memory, seen, sample, head, queries);
      if (!scores.are_moderate) return false;
      const Kept kept(attention, dropout, memory, sample, head, queries, scores.keys);
      const Matrix lines = scores.values, factors = memory.take(1, queries.size());
      for (int64_t at = 0; at < lines.columns; at += kLanes) {
        const Weights weights(lines, at);
        if (!dropout.is_safe && has_a_blind_query(weights, lines.columns - at)) return false;
        store(factors.data + at, 1 / weights.sum);
        for (int64_t key = 0; key < lines.rows; ++key) {
          store(lines.row(key) + at, load(lines.row(key) + at) * kept.factors(key, at));
        }
      }
      const Matrix own = rows_in(output.at(sample, head), queries);
      if (!write_by_query(memory, rows_in(seen.values, scores.keys), lines, factors.data, own)) return false;
    }
    return true;
  });
}

// Turns `lines` into the weights that the values got, and `slopes` from those weights' gradient into the scores'.
inline void differentiate(const Matrix lines, const Weights& weights, const Kept kept, float scale, const Matrix slopes,
                          int64_t at) {
  const Vec share = 1 / weights.sum;
  Vec mean_slope{};
  for (int64_t key = 0; key < lines.rows; ++key) {
    mean_slope += load(lines.row(key) + at) * (load(slopes.row(key) + at) * kept.factors(key, at));
  }
  mean_slope *= share;
  for (int64_t key = 0; key < lines.rows; ++key) {
    const Vec weight = load(lines.row(key) + at) * share, factor = kept.factors(key, at);
    store(lines.row(key) + at, weight * factor);
    store(slopes.row(key) + at, weight * scale * (load(slopes.row(key) + at) * factor - mean_slope));
  }
}

bool attend_backward(const Attention& attention, const Dropout& dropout, const Heads& gradient, const Heads& of_query,
                     const Heads& of_key, const Heads& of_value) {
  const auto blocks = blocks_of({0, attention.query.first.rows}, kPanelColumns);
  return each_head(attention, [&](Workspace& rest, int64_t sample, int64_t head, const KeysAndValues& seen) {
    SumOverQueries key_sums(rest, of_key.at(sample, head)), value_sums(rest, of_value.at(sample, head));
    for (Range queries : blocks) {
      Workspace memory = rest;
      auto own = [&](const Heads& heads) { return rows_in(heads.at(sample, head), queries); };
      const Scores scores(attention, memory, seen, sample, head, queries);
      if (!scores.are_moderate) return false;
      const Kept kept(attention, dropout, memory, sample, head, queries, scores.keys);
      const Matrix after = memory.copy_of(own(gradient).transposed()), lines = scores.values;
      const Matrix slopes = product(memory, rows_in(seen.values, scores.keys), after);
      for (int64_t at = 0; at < lines.columns; at += kLanes) {
        const Weights weights(lines, at);
        if (!dropout.is_safe && has_a_blind_query(weights, lines.columns - at)) return false;
        differentiate(lines, weights, kept, attention.scale, slopes, at);
      }
      value_sums.add(lines, scores.keys, gradient.at(sample, head), queries);
      key_sums.add(slopes, scores.keys, attention.query.at(sample, head), queries);
      if (!write_by_query(memory, rows_in(seen.keys, scores.keys), slopes, nullptr, own(of_query))) return false;
    }
    return true;
  });
}

}  // namespace opweave
