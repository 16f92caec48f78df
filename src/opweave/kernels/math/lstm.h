// The recurrence of one LSTM layer in one direction.
//
// Samples do not meet, so each thread takes its own through all steps, and no step ends in a barrier. Weights that
// are too large to stay in a core's cache are shared among the threads instead, step by step.
#pragma once

#include "functions.h"
#include "products.h"

namespace opweave {

struct RecurrentWeights;
struct RecurrentSums;

// Calls `body(samples, the packed weights)`.
template <typename Body>
void in_shares_of_samples(const Recurrence& layer, const Matrix& weights, Body body) {
  float* packed = scratch<RecurrentWeights>(packed_size(weights.rows, weights.columns));
  pack_matrix(weights, packed);
  const int64_t least_samples = weights.rows * weights.columns <= 2 * kBlockValues ? 4 : kRowsTogether;
  const int64_t parts = std::clamp<int64_t>(layer.batch / least_samples, 1, thread_count());
  in_parts(parts, [&](int64_t part) { body(part_of({0, layer.batch}, part, parts), packed); });
}

inline Matrix dense_rows(float* data, int64_t columns, Range rows) {
  return {data + rows.begin * columns, rows.size(), columns, columns, 1};
}

void run_lstm(const Recurrence& layer, const float* bias, float* hidden, float* cell, float* outputs) {
  const int64_t width = layer.weights.columns;
  in_shares_of_samples(layer, layer.weights.transposed(), [&](Range samples, const float* packed) {
    const Matrix sums = dense_rows(scratch<RecurrentSums>(samples.size() * 4 * width), 4 * width, {0, samples.size()});
    for (int64_t count = 0; count < layer.steps; ++count) {
      const int64_t step = layer.is_reversed ? layer.steps - 1 - count : count;
      multiply_packed(dense_rows(hidden, width, samples), packed, bias, sums);
      for (int64_t sample = samples.begin; sample < samples.end; ++sample) {
        const int64_t row = step * layer.batch + sample;
        float *saved = layer.saved.row(row), *own_hidden = hidden + sample * width, *own_cell = cell + sample * width;
        const float* recurrent = sums.row(sample - samples.begin);
        for (int64_t gate = 0; gate < 4; ++gate) {
          for (int64_t at = gate * width; at < (gate + 1) * width; at += kLanes) {
            const First lanes((gate + 1) * width - at);
            const Vec sum = lanes.load(saved + at) + lanes.load(recurrent + at);
            lanes.store(saved + at, gate == kCandidate ? tanh(sum) : sigmoid(sum));
          }
        }
        std::copy_n(own_hidden, width, saved + kHiddenBefore * width);
        std::copy_n(own_cell, width, saved + kCellBefore * width);
        for (int64_t at = 0; at < width; at += kLanes) {
          const First lanes(width - at);
          auto part = [&](Saved which) { return lanes.load(saved + which * width + at); };
          const Vec next_cell = part(kForget) * part(kCellBefore) + part(kAdmit) * part(kCandidate);
          lanes.store(own_cell + at, next_cell);
          lanes.store(own_hidden + at, part(kShow) * tanh(next_cell));
        }
        std::copy_n(own_hidden, width, outputs + row * width);
      }
    }
  });
}

void run_lstm_backward(const Recurrence& layer, const float* of_outputs, float* of_hidden, float* of_cell,
                       float* of_gates) {
  const int64_t width = layer.weights.columns;
  in_shares_of_samples(layer, layer.weights, [&](Range samples, const float* packed) {
    for (int64_t count = 0; count < layer.steps; ++count) {
      const int64_t first_row = (layer.is_reversed ? count : layer.steps - 1 - count) * layer.batch;
      for (int64_t sample = samples.begin; sample < samples.end; ++sample) {
        const int64_t row = first_row + sample;
        for (int64_t at = 0; at < width; at += kLanes) {
          const First lanes(width - at);
          auto part = [&](Saved which) { return lanes.load(layer.saved.row(row) + which * width + at); };
          auto give = [&](Saved gate, Vec slope) { lanes.store(of_gates + (4 * row + gate) * width + at, slope); };
          const Vec admit = part(kAdmit), forget = part(kForget), candidate = part(kCandidate), show = part(kShow);
          const Vec before = part(kCellBefore), squashed = tanh(forget * before + admit * candidate);
          Vec hidden = lanes.load(of_hidden + sample * width + at);
          if (of_outputs) hidden += lanes.load(of_outputs + row * width + at);
          const Vec cell = lanes.load(of_cell + sample * width + at) + hidden * show * (1 - squashed * squashed);
          give(kAdmit, cell * candidate * admit * (1 - admit));
          give(kForget, cell * before * forget * (1 - forget));
          give(kCandidate, cell * admit * (1 - candidate * candidate));
          give(kShow, hidden * squashed * show * (1 - show));
          lanes.store(of_cell + sample * width + at, cell * forget);
        }
      }
      const Matrix gates = dense_rows(of_gates + first_row * 4 * width, 4 * width, samples);
      multiply_packed(gates, packed, nullptr, dense_rows(of_hidden, width, samples));
    }
  });
}

}  // namespace opweave
