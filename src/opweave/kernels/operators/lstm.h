// One layer of nn.LSTM in one direction, on sequences of [step][sample][feature].
#pragma once

#include "tensors.h"

namespace opweave {

inline Matrix every_step(const Tensor& dense) {
  return {floats(dense), dense.size(0) * dense.size(1), dense.size(2), dense.size(2), 1};
}

inline Matrix saved_parts(const Recurrence& layer, Saved first, int64_t count) {
  const int64_t width = layer.weights.columns;
  return {layer.saved.data + first * width, layer.saved.rows, count * width, layer.saved.row_stride, 1};
}

// A state that the recurrence may write over. None stands for zeros.
inline Tensor state_from(const MaybeTensor& given, int64_t batch, int64_t width) {
  Tensor state = new_floats({batch, width});
  return given && given->defined() ? state.copy_(*given) : state.zero_();
}

using Four = std::tuple<Tensor, Tensor, Tensor, Tensor>;

// The outputs, the last hidden and cell states, and what the backward pass needs.
inline Four lstm(const Tensor& any_input, const Tensor& input_weights, const Tensor& any_weights,
                 const Tensor& input_bias, const Tensor& bias, const Tensor& first_hidden, const Tensor& first_cell,
                 bool is_reversed) {
  const Tensor input = any_input.contiguous(), weights = packable(any_weights);
  const int64_t steps = input.size(0), batch = input.size(1), width = weights.size(1);
  const Tensor outputs = result_floats(0, {steps, batch, width}),
               saved = result_floats(3, {steps, batch, kSavedParts * width});
  const Tensor hidden = state_from(first_hidden, batch, width), cell = state_from(first_cell, batch, width);
  const Recurrence layer{steps, batch, is_reversed, matrix_of(weights), every_step(saved)};
  multiply(every_step(input), matrix_of(packable(input_weights)).transposed(), floats(input_bias.contiguous()),
           saved_parts(layer, kAdmit, 4));
  run_lstm(layer, floats(bias.contiguous()), floats(hidden), floats(cell), floats(outputs));
  return {outputs, hidden, cell, saved};
}

// The gradients of the four gates' sums at every step, of the hidden weights, and of the first hidden and cell states.
inline Four lstm_backward(const MaybeTensor& of_outputs, const MaybeTensor& of_last_hidden,
                          const MaybeTensor& of_last_cell, const Tensor& any_weights, const Tensor& any_saved,
                          bool is_reversed) {
  const Tensor weights = packable(any_weights), saved = any_saved.contiguous();
  const int64_t steps = saved.size(0), batch = saved.size(1), width = weights.size(1);
  const Tensor of_gates = result_floats(0, {steps, batch, 4 * width}),
               of_weights = result_floats(1, {4 * width, width});
  const Tensor of_hidden = state_from(of_last_hidden, batch, width), of_cell = state_from(of_last_cell, batch, width);
  const Recurrence layer{steps, batch, is_reversed, matrix_of(weights), every_step(saved)};
  run_lstm_backward(layer, floats(dense_or_none(of_outputs)), floats(of_hidden), floats(of_cell), floats(of_gates));
  multiply(every_step(of_gates).transposed(), saved_parts(layer, kHiddenBefore, 1), nullptr, matrix_of(of_weights));
  return {of_gates, of_weights, of_hidden, of_cell};
}

}  // namespace opweave
