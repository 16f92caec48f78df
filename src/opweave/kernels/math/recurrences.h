// The recurrence of one LSTM or GRU layer in one direction.
//
// Samples do not meet, so each thread takes its own through all steps, and no step ends in a barrier. Weights that
// are too large to stay in a core's cache are shared among the threads instead, step by step.
#pragma once

#include "functions.h"
#include "products.h"

namespace opweave::OPWEAVE_PRECISION {

struct RecurrentWeights;
struct RecurrentSums;

// Calls `body(samples, the packed weights)`.
template <typename Body>
void in_shares_of_samples(const Recurrence& layer, const Matrix& weights, Body body) {
  Real* packed = scratch<RecurrentWeights>(packed_size(weights.rows, weights.columns));
  pack_matrix(weights, packed);
  const int64_t least_samples = weights.rows * weights.columns <= 2 * kBlockValues ? 4 : kRowsTogether;
  const int64_t parts = std::clamp<int64_t>(layer.batch / least_samples, 1, thread_count());
  in_parts(parts, [&](int64_t part) { body(part_of({0, layer.batch}, part, parts), packed); });
}

inline Matrix dense_rows(Real* data, int64_t columns, Range rows) {
  return {data + rows.begin * columns, rows.size(), columns, columns, 1};
}

// Some adjacent features of one sample in one step.
struct Features {
  OPWEAVE_INLINE Vec of(const Real* row, int64_t part = 0) const { return lanes.load(row + part * width + at); }
  OPWEAVE_INLINE void put(Real* row, int64_t part, Vec value) const { lanes.store(row + part * width + at, value); }

  int64_t width, at;
  First lanes;
};

template <typename Body>
OPWEAVE_INLINE void each_features(int64_t width, Body body) {
  along_row(width, [&](int64_t at, First lanes) __attribute__((always_inline)) { body(Features{width, at, lanes}); });
}

// Calls `cell(sample, row among all steps, the hidden state's share of the sums)` in the order of time.
template <typename Cell>
void step_forward(const Recurrence& layer, const Real* bias, Cell cell) {
  const int64_t width = layer.weights.columns, count = layer.weights.rows;
  in_shares_of_samples(layer, layer.weights.transposed(), [&](Range samples, const Real* packed) {
    const Matrix sums = dense_rows(scratch<RecurrentSums>(samples.size() * count), count, {0, samples.size()});
    for (int64_t done = 0; done < layer.steps; ++done) {
      const int64_t first_row = (layer.is_reversed ? layer.steps - 1 - done : done) * layer.batch;
      multiply_packed(dense_rows(layer.hidden, width, samples), packed, bias, sums);
      for (int64_t sample = samples.begin; sample < samples.end; ++sample) {
        cell(sample, first_row + sample, sums.row(sample - samples.begin));
      }
    }
  });
}

// Calls `cell(sample, row among all steps)` against time. It writes that row of `of_sums`, and leaves in `hidden` the
// part of its gradient that does not pass through the weights.
template <typename Cell>
void step_backward(const Recurrence& layer, Real* of_sums, Cell cell) {
  const int64_t width = layer.weights.columns, count = layer.weights.rows;
  in_shares_of_samples(layer, layer.weights, [&](Range samples, const Real* packed) {
    const Matrix through = dense_rows(scratch<RecurrentSums>(samples.size() * width), width, {0, samples.size()});
    for (int64_t done = 0; done < layer.steps; ++done) {
      const int64_t first_row = (layer.is_reversed ? done : layer.steps - 1 - done) * layer.batch;
      for (int64_t sample = samples.begin; sample < samples.end; ++sample) cell(sample, first_row + sample);
      multiply_packed(dense_rows(of_sums + first_row * count, count, samples), packed, nullptr, through);
      add_to_rows(dense_rows(layer.hidden, width, samples), through);
    }
  });
}

void run_lstm(const Recurrence& layer, const Real* gates, const Real* bias, Real* outputs) {
  const int64_t width = layer.weights.columns;
  step_forward(layer, bias, [&](int64_t sample, int64_t row, const Real* sums) {
    Real *saved = layer.saved + row * kSavedParts * width, *output = outputs + row * width;
    Real *hidden = layer.hidden + sample * width, *cell = layer.cell + sample * width;
    const Real* given = gates + row * 4 * width;
    for (const Saved gate : {kAdmit, kForget, kShow}) {
      each_features(width,
                    [&](Features own) { own.put(saved, gate, sigmoid(own.of(given, gate) + own.of(sums, gate))); });
    }
    each_features(width, [&](Features own) {
      const Vec candidate = tanh(own.of(given, kCandidate) + own.of(sums, kCandidate)), before = own.of(cell);
      own.put(saved, kCandidate, candidate);
      own.put(saved, kCellBefore, before);
      own.put(cell, 0, own.of(saved, kForget) * before + own.of(saved, kAdmit) * candidate);
    });
    each_features(width, [&](Features own) {
      const Vec next = own.of(saved, kShow) * tanh(own.of(cell));
      own.put(saved, kHiddenBefore, own.of(hidden));
      own.put(hidden, 0, next);
      own.put(output, 0, next);
    });
  });
}

void run_lstm_backward(const Recurrence& layer, const Real* of_outputs, Real* of_gates) {
  const int64_t width = layer.weights.columns;
  step_backward(layer, of_gates, [&](int64_t sample, int64_t row) {
    const Real *saved = layer.saved + row * kSavedParts * width,
               *of_output = of_outputs ? of_outputs + row * width : nullptr;
    Real *of_hidden = layer.hidden + sample * width, *of_cell = layer.cell + sample * width;
    Real* slopes = of_gates + row * 4 * width;
    each_features(width, [&](Features own) {
      const Vec admit = own.of(saved, kAdmit), forget = own.of(saved, kForget), show = own.of(saved, kShow);
      const Vec candidate = own.of(saved, kCandidate), before = own.of(saved, kCellBefore);
      const Vec squashed = tanh(forget * before + admit * candidate);
      const Vec hidden = own.of(of_hidden) + (of_output ? own.of(of_output) : Vec{});
      const Vec cell = own.of(of_cell) + hidden * show * (1 - squashed * squashed);
      own.put(slopes, kAdmit, cell * candidate * admit * (1 - admit));
      own.put(slopes, kForget, cell * before * forget * (1 - forget));
      own.put(slopes, kCandidate, cell * admit * (1 - candidate * candidate));
      own.put(slopes, kShow, hidden * squashed * show * (1 - show));
      own.put(of_cell, 0, cell * forget);
      own.put(of_hidden, 0, Vec{});
    });
  });
}

void run_gru(const Recurrence& layer, const Real* gates, const Real* bias, Real* outputs) {
  const int64_t width = layer.weights.columns;
  step_forward(layer, bias, [&](int64_t sample, int64_t row, const Real* sums) {
    Real *saved = layer.saved + row * kSavedParts * width, *output = outputs + row * width;
    Real* hidden = layer.hidden + sample * width;
    const Real* given = gates + row * 3 * width;
    for (const Saved gate : {kReset, kKeep}) {
      each_features(width,
                    [&](Features own) { own.put(saved, gate, sigmoid(own.of(given, gate) + own.of(sums, gate))); });
    }
    each_features(width, [&](Features own) {
      const Vec share = own.of(sums, kCandidate), before = own.of(hidden);
      const Vec candidate = tanh(own.of(given, kCandidate) + own.of(saved, kReset) * share);
      const Vec next = (before - candidate) * own.of(saved, kKeep) + candidate;
      own.put(saved, kCandidate, candidate);
      own.put(saved, kHiddenShare, share);
      own.put(saved, kHiddenBefore, before);
      own.put(saved, kCellBefore, Vec{});
      own.put(hidden, 0, next);
      own.put(output, 0, next);
    });
  });
}

void run_gru_backward(const Recurrence& layer, const Real* of_outputs, Real* of_gates, Real* of_sums) {
  const int64_t width = layer.weights.columns;
  step_backward(layer, of_sums, [&](int64_t sample, int64_t row) {
    const Real *saved = layer.saved + row * kSavedParts * width,
               *of_output = of_outputs ? of_outputs + row * width : nullptr;
    Real* of_hidden = layer.hidden + sample * width;
    Real *of_input = of_gates + row * 3 * width, *of_recurrent = of_sums + row * 3 * width;
    each_features(width, [&](Features own) {
      const Vec reset = own.of(saved, kReset), keep = own.of(saved, kKeep), candidate = own.of(saved, kCandidate);
      const Vec hidden = own.of(of_hidden) + (of_output ? own.of(of_output) : Vec{});
      const Vec of_candidate = (hidden - hidden * keep) * (1 - candidate * candidate);
      const Vec of_reset = of_candidate * own.of(saved, kHiddenShare) * (1 - reset) * reset;
      const Vec of_keep = hidden * (own.of(saved, kHiddenBefore) - candidate) * (1 - keep) * keep;
      for (Real* slopes : {of_input, of_recurrent}) {
        own.put(slopes, kReset, of_reset);
        own.put(slopes, kKeep, of_keep);
      }
      own.put(of_input, kCandidate, of_candidate);
      own.put(of_recurrent, kCandidate, of_candidate * reset);
      own.put(of_hidden, 0, hidden * keep);
    });
  });
}

}  // namespace opweave::OPWEAVE_PRECISION
