// Calls each function of kernels.h on seeded values, and prints a line for each result: a name, then the values.
// The sizes fall on both sides of every vector width. It needs no PyTorch, so it runs wherever it compiles.
#include <cmath>
#include <cstdio>
#include <deque>
#include <memory>
#include <random>
#include <vector>

#include "kernels/math/kernels.h"

using namespace opweave;

namespace {

std::mt19937 generator;
std::deque<std::vector<float>> memory;

float* values(int64_t count, float low = -1, float high = 1) {
  for (float& value : memory.emplace_back(count)) value = low + (high - low) * (generator() % 4096) / 4096;
  return memory.back().data();
}

Matrix matrix(int64_t rows, int64_t columns) { return {values(rows * columns), rows, columns, columns, 1}; }

void show(const char* name, const float* data, int64_t count) {
  std::printf("%s", name);
  for (int64_t i = 0; i < count; ++i) std::printf(" %.8g", data[i]);
  std::printf("\n");
}

void show(const char* name, const Matrix& dense) { show(name, dense.data, dense.rows * dense.columns); }

void products(int64_t rows, int64_t inner, int64_t columns) {
  const Matrix result = matrix(rows, columns), flipped = matrix(columns, rows);
  for (const Matrix& left : {matrix(rows, inner), matrix(inner, rows).transposed()}) {
    for (const Matrix& right : {matrix(inner, columns), matrix(columns, inner).transposed()}) {
      multiply(left, right, values(columns), result);
      show("multiply", result);
      add_product(left, right, result);
      show("add_product", result);
      struct alignas(64) Line {
        float lanes[16];
      };
      std::vector<Line> packed(packed_size(inner, columns) / 16 + 1);
      pack_matrix(right, packed[0].lanes);
      multiply_packed(left, packed[0].lanes, nullptr, result);
      show("multiply_packed", result);
    }
  }
  copy_transposed(result, flipped);
  show("copy_transposed", flipped);
  float* sums = values(columns);
  sum_rows(result, sums);
  show("sum_rows", sums, columns);
}

void convolutions(int64_t inputs, int64_t outputs, int64_t kernel, int64_t stride, int64_t dilation) {
  const auto axis = [&](int64_t size) {
    const int64_t padding = kernel / 2, output = (size + 2 * padding - dilation * (kernel - 1) - 1) / stride + 1;
    return Window::Axis{size, output, kernel, stride, padding, dilation};
  };
  const Window window{2, axis(7), axis(9)};
  const int64_t taps = window.taps(), before = 2 * 7 * 9, after = 2 * window.y.output * window.x.output;
  const Matrix input = matrix(before, inputs), of_input = matrix(before, inputs), output = matrix(after, outputs);
  const Filters filters{values(outputs * inputs * taps), inputs * taps, taps, 1};
  convolve(window, Towards::kOutput, input, filters, values(outputs), output);
  show("convolve", output);
  convolve(window, Towards::kInput, output, filters, nullptr, of_input);
  show("convolve", of_input);
  filter_gradient(window, input, output, filters);
  show("filter_gradient", filters.data, outputs * inputs * taps);

  const Matrix by_channel = matrix(after, inputs);
  const int64_t width = inputs % 4 ? 1 : 4;
  float* own_filters = values(inputs * width * taps);
  convolve_channels(window, Towards::kOutput, width, input, own_filters, values(inputs), by_channel);
  show("convolve_channels", by_channel);
  convolve_channels(window, Towards::kInput, width, by_channel, own_filters, nullptr, of_input);
  show("convolve_channels", of_input);
  channel_filter_gradient(window, width, input, by_channel, own_filters);
  show("channel_filter_gradient", own_filters, inputs * width * taps);
  if (dilation > 1) return;
  average_windows(window, Towards::kOutput, input, by_channel);
  show("average_windows", by_channel);
  average_windows(window, Towards::kInput, by_channel, of_input);
  show("average_windows", of_input);
}

void normalisations(int64_t rows, int64_t columns) {
  const Matrix input = matrix(rows, columns), output = matrix(rows, columns), gradient = matrix(rows, columns);
  const Matrix of_parameters = matrix(2, columns);
  const Normalisation state{values(columns), values(columns), values(columns),    values(columns, 1, 2),
                            values(columns), values(columns), values(2 * columns)};
  const Activation leaky{0, NAN, 0.1f};
  batch_norm(input, matrix(rows, columns), state, 0.1, 1e-5, leaky, output);
  show("batch_norm", output);
  show("batch_norm", state.running_variance, columns);
  batch_norm_backward(gradient, input, state, leaky, output, of_parameters.row(0), of_parameters.row(1));
  show("batch_norm_backward", output);
  show("batch_norm_backward", of_parameters);
  const int64_t groups = columns % 2 ? 1 : 2;
  group_norm(input, groups, state, 1e-5, output);
  show("group_norm", output);
  group_norm_backward(gradient, input, groups, state, output, of_parameters.row(0), of_parameters.row(1));
  show("group_norm_backward", output);
  show("group_norm_backward", of_parameters);
}

void attention(int64_t length, int64_t width, bool is_causal) {
  const auto heads = [&](int64_t columns) {
    return Heads{{values(4 * length * columns), length, columns, columns, 1}, 2 * length * columns, length * columns};
  };
  const Heads mask = is_causal ? Heads{} : heads(length);
  const Attention call{2, 2, 1, heads(width), heads(width), heads(width), mask, 0.3f, is_causal};
  const Heads output = heads(width), log_sums = heads(1), of[] = {heads(width), heads(width), heads(width)};
  if (attend(call, output, log_sums)) show("attend", output.first.data, 4 * length * width);
  if (!attend_backward(call, heads(width), output, log_sums, of[0], of[1], of[2])) return;
  for (const Heads& gradient : of) show("attend_backward", gradient.first.data, 4 * length * width);
  const auto kept = std::make_unique<bool[]>(4 * length * length);
  for (int64_t i = 0; i < 4 * length * length; ++i) kept[i] = generator() % 4;
  const Dropout dropout{kept.get(), 4.f / 3, true};
  if (attend(call, dropout, output)) show("attend", output.first.data, 4 * length * width);
  if (!attend_backward(call, dropout, heads(width), of[0], of[1], of[2])) return;
  for (const Heads& gradient : of) show("attend_backward", gradient.first.data, 4 * length * width);
}

void recurrences(int64_t batch, int64_t width, bool is_reversed) {
  const int64_t steps = 3, rows = steps * batch;
  auto layer_with = [&](int64_t gates) {
    return Recurrence{steps,
                      batch,
                      is_reversed,
                      matrix(gates * width, width),
                      values(rows * kSavedParts * width),
                      values(batch * width),
                      values(batch * width)};
  };
  const Matrix outputs = matrix(rows, width), of_gates = matrix(rows, 4 * width);
  const Recurrence lstm = layer_with(4), gru = layer_with(3);
  const float *gates = values(rows * 4 * width), *bias = values(4 * width), *of_outputs = values(rows * width);
  run_lstm(lstm, gates, bias, outputs.data);
  show("run_lstm", outputs);
  run_lstm_backward(lstm, of_outputs, of_gates.data);
  show("run_lstm_backward", of_gates);
  run_gru(gru, gates, bias, outputs.data);
  show("run_gru", outputs);
  run_gru_backward(gru, of_outputs, of_gates.data, values(rows * 3 * width));
  show("run_gru_backward", of_gates);
}

void edges(int64_t nodes, int64_t columns) {
  std::vector<int64_t> ends(200);
  for (int64_t& end : ends) end = generator() % nodes;
  const Edges all{100, {&ends[0], 2}, {&ends[1], 2}, matrix(100, 1)};
  const Matrix rows = matrix(nodes, columns), start = matrix(nodes, columns), sums = matrix(nodes, columns);
  if (add_over_edges(all, rows, start, sums)) show("add_over_edges", sums);
}

void draws(int64_t count) {
  uint32_t state[624];
  for (uint32_t& word : state) word = generator();
  int unread = 5;
  float* drawn = values(count);
  draw_bernoulli(state, unread, 0.3, drawn, count);
  show("draw_bernoulli", drawn, count);
}

void updates(int64_t count) {
  for (Rule rule : {kSgd, kAdam, kRmsprop, kAdagrad}) {
    const Slices<float> at{values(count), values(count), {values(count, 1, 2), values(count, 0, 0.5), values(count)}};
    update(rule, at, count, {0.1, 0.01, 0, 1e-8, 0.9, 0.99, 1}, 3);
    show("update", at.parameter, count);
  }
}

}  // namespace

int main() {
  for (int64_t size : {2, 3, 4, 7, 16, 21, 34, 67}) {
    for (int64_t other : {1, 5, 18, 49}) {
      products(other, 3 * size, size);
      products(size, other, 2 * size + 1);
      normalisations(8 * other, size);
      attention(other, size, size % 2);
      recurrences(other, size, size % 2);
      edges(other, size);
    }
    convolutions(size, 5, 1, 1, 1);
    convolutions(3, size, 3, 1, 1);
    convolutions(size, size, 3, 2, 1);
    convolutions(size, 19, 3, 1, 2);
    draws(31 * size);
    updates(size * size * 5);
    memory.clear();
  }
}
