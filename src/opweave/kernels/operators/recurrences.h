// One layer of nn.LSTM or nn.GRU in one direction, on sequences of [step][sample][feature]. Each operator has a plain
// form, which calls PyTorch's operators step by step, and a fused one.
#pragma once

#include "tensors.h"

namespace opweave {

using Three = std::tuple<Tensor, Tensor, Tensor>;

class Layer {
 public:
  // The recurrence writes over copies of the states. None stands for zeros.
  Layer(const Tensor& sequences, const Tensor& weights, const MaybeTensor& hidden, const MaybeTensor& cell,
        bool is_reversed)
      : steps(sequences.size(0)),
        batch(sequences.size(1)),
        width(weights.size(1)),
        weights(packable(weights)),
        hidden(state_from(hidden)),
        cell(state_from(cell)),
        is_reversed_(is_reversed) {}

  Tensor result(size_t position, int64_t parts) const {
    return result_floats(position, {steps, batch, parts * width}, weights.scalar_type());
  }

  // Calls `kernel(the recurrence, a pointer for each tensor)` in the layer's precision.
  template <typename Kernel, typename... Tensors>
  void run(Kernel kernel, const Tensor& saved, const Tensors&... tensors) const {
    auto in = [&]<typename T>(T) {
      using Recurrence = std::conditional_t<std::is_same_v<T, float>, f32::Recurrence, f64::Recurrence>;
      const MatrixOf<T> matrix{values_of<T>(weights), weights.size(0), width, weights.stride(0), weights.stride(1)};
      const Tensor dense = saved.contiguous();
      kernel(
          Recurrence{steps, batch, is_reversed_, matrix, values_of<T>(dense), values_of<T>(hidden), values_of<T>(cell)},
          values_of<T>(dense_or_none(tensors))...);
    };
    weights.scalar_type() == at::kDouble ? in(0.0) : in(0.f);
  }

  int64_t step_after(int64_t done) const { return is_reversed_ ? steps - 1 - done : done; }
  int64_t step_before(int64_t done) const { return steps - 1 - step_after(done); }
  std::vector<Tensor> parts(const Tensor& sequences, int64_t step) const { return sequences[step].split(width, 1); }

  std::vector<Tensor> hidden_shares(const MaybeTensor& bias) const {
    return (is_given(bias) ? bias->addmm(hidden, weights.t()) : hidden.mm(weights.t())).split(width, 1);
  }

  static bool is_given(const MaybeTensor& tensor) { return tensor && tensor->defined(); }

  const int64_t steps, batch, width;
  const Tensor weights, hidden, cell;

 private:
  Tensor state_from(const MaybeTensor& given) const {
    const Tensor state = weights.new_empty({batch, width});
    return is_given(given) ? state.copy_(*given) : state.zero_();
  }

  const bool is_reversed_;
};

inline Tensor one_minus(const Tensor& value) { return value.neg().add_(1); }
inline Tensor through_sigmoid(const Tensor& slope, const Tensor& gate) { return slope.mul(one_minus(gate)).mul_(gate); }
inline Tensor through_tanh(const Tensor& slope, const Tensor& gate) { return slope.mul(one_minus(gate.mul(gate))); }

// The outputs, the last hidden and cell states, and what the backward pass needs.
template <bool Fused>
std::tuple<Tensor, Tensor, Tensor, Tensor> lstm(const Tensor& gates, const Tensor& weights, const MaybeTensor& bias,
                                                const Tensor& hidden, const MaybeTensor& cell, bool is_reversed) {
  const Layer layer(gates, weights, hidden, cell, is_reversed);
  const Tensor outputs = layer.result(0, 1), saved = layer.result(3, kSavedParts);
  if (Fused) layer.run([](auto... given) { run_lstm(given...); }, saved, gates, bias, outputs);
  for (int64_t done = 0; !Fused && done < layer.steps; ++done) {
    const int64_t step = layer.step_after(done);
    const auto given = layer.parts(gates, step), kept = layer.parts(saved, step), shares = layer.hidden_shares(bias);
    for (const Saved gate : {kAdmit, kForget, kShow}) kept[gate].copy_(given[gate].add(shares[gate]).sigmoid_());
    kept[kCandidate].copy_(given[kCandidate].add(shares[kCandidate]).tanh_());
    kept[kHiddenBefore].copy_(layer.hidden);
    kept[kCellBefore].copy_(layer.cell);
    layer.cell.mul_(kept[kForget]).add_(kept[kAdmit].mul(kept[kCandidate]));
    outputs[step].copy_(layer.hidden.copy_(layer.cell.tanh().mul_(kept[kShow])));
  }
  return {outputs, layer.hidden, layer.cell, saved};
}

// The gradients of the gates' sums at every step, and of the first hidden and cell states.
template <bool Fused>
Three lstm_backward(const MaybeTensor& of_outputs, const MaybeTensor& of_hidden, const MaybeTensor& of_cell,
                    const Tensor& weights, const Tensor& saved, bool is_reversed) {
  const Layer layer(saved, weights, of_hidden, of_cell, is_reversed);
  const Tensor of_gates = layer.result(0, 4);
  if (Fused) layer.run([](auto... given) { run_lstm_backward(given...); }, saved, of_outputs, of_gates);
  for (int64_t done = 0; !Fused && done < layer.steps; ++done) {
    const int64_t step = layer.step_before(done);
    const auto kept = layer.parts(saved, step), slopes = layer.parts(of_gates, step);
    if (Layer::is_given(of_outputs)) layer.hidden.add_((*of_outputs)[step]);
    const Tensor squashed = kept[kForget].mul(kept[kCellBefore]).add_(kept[kAdmit].mul(kept[kCandidate])).tanh_();
    layer.cell.add_(through_tanh(layer.hidden.mul(kept[kShow]), squashed));
    slopes[kAdmit].copy_(through_sigmoid(layer.cell.mul(kept[kCandidate]), kept[kAdmit]));
    slopes[kForget].copy_(through_sigmoid(layer.cell.mul(kept[kCellBefore]), kept[kForget]));
    slopes[kCandidate].copy_(through_tanh(layer.cell.mul(kept[kAdmit]), kept[kCandidate]));
    slopes[kShow].copy_(through_sigmoid(layer.hidden.mul(squashed), kept[kShow]));
    layer.cell.mul_(kept[kForget]);
    layer.hidden.copy_(of_gates[step].mm(weights));
  }
  return {of_gates, layer.hidden, layer.cell};
}

// The outputs, the last hidden state, and what the backward pass needs.
template <bool Fused>
Three gru(const Tensor& gates, const Tensor& weights, const MaybeTensor& bias, const Tensor& hidden, const MaybeTensor&,
          bool is_reversed) {
  const Layer layer(gates, weights, hidden, {}, is_reversed);
  const Tensor outputs = layer.result(0, 1), saved = layer.result(2, kSavedParts);
  if (Fused) layer.run([](auto... given) { run_gru(given...); }, saved, gates, bias, outputs);
  for (int64_t done = 0; !Fused && done < layer.steps; ++done) {
    const int64_t step = layer.step_after(done);
    const auto given = layer.parts(gates, step), kept = layer.parts(saved, step), shares = layer.hidden_shares(bias);
    for (const Saved gate : {kReset, kKeep}) kept[gate].copy_(given[gate].add(shares[gate]).sigmoid_());
    kept[kCandidate].copy_(given[kCandidate].add(shares[kCandidate].mul(kept[kReset])).tanh_());
    kept[kHiddenShare].copy_(shares[kCandidate]);
    kept[kHiddenBefore].copy_(layer.hidden);
    kept[kCellBefore].zero_();
    outputs[step].copy_(layer.hidden.sub_(kept[kCandidate]).mul_(kept[kKeep]).add_(kept[kCandidate]));
  }
  return {outputs, layer.hidden, saved};
}

// The gradients of the input's and of the hidden state's shares of the sums at every step, and of the first state.
template <bool Fused>
Three gru_backward(const MaybeTensor& of_outputs, const MaybeTensor& of_hidden, const MaybeTensor&,
                   const Tensor& weights, const Tensor& saved, bool is_reversed) {
  const Layer layer(saved, weights, of_hidden, {}, is_reversed);
  const Tensor of_gates = layer.result(0, 3), of_sums = layer.result(1, 3);
  if (Fused) layer.run([](auto... given) { run_gru_backward(given...); }, saved, of_outputs, of_gates, of_sums);
  for (int64_t done = 0; !Fused && done < layer.steps; ++done) {
    const int64_t step = layer.step_before(done);
    const auto kept = layer.parts(saved, step), slopes = layer.parts(of_gates, step);
    if (Layer::is_given(of_outputs)) layer.hidden.add_((*of_outputs)[step]);
    slopes[kCandidate].copy_(through_tanh(layer.hidden.sub(layer.hidden.mul(kept[kKeep])), kept[kCandidate]));
    slopes[kReset].copy_(through_sigmoid(slopes[kCandidate].mul(kept[kHiddenShare]), kept[kReset]));
    slopes[kKeep].copy_(through_sigmoid(layer.hidden.mul(kept[kHiddenBefore].sub(kept[kCandidate])), kept[kKeep]));
    of_sums[step].copy_(of_gates[step]);
    layer.parts(of_sums, step)[kCandidate].mul_(kept[kReset]);
    layer.hidden.mul_(kept[kKeep]).add_(of_sums[step].mm(weights));
  }
  return {of_gates, of_sums, layer.hidden};
}

}  // namespace opweave
