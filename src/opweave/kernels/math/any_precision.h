// The kernels that exist for each kind of `Real`. kernels.h includes this once for each, so it has no guard.

struct Matrix {
  Real* data;
  int64_t rows, columns, row_stride, column_stride;

  Real* row(int64_t index) const { return data + index * row_stride; }
  Matrix transposed() const { return {data, columns, rows, column_stride, row_stride}; }
};

// One of `right`'s strides is 1, and so is `result`'s column stride. `bias` is a row, or null.
void multiply(const Matrix& left, const Matrix& right, const Real* bias, const Matrix& result);
void add_product(const Matrix& left, const Matrix& right, const Matrix& total);

// The same with a library's innermost kernel, which takes row-major matrices that fit the cache.
using MicroKernel = void (*)(const Matrix& left, const Matrix& right, const Matrix& result, bool adds);
void multiply_with(MicroKernel, const Matrix& left, const Matrix& right, const Real* bias, const Matrix& result);

// A right-hand matrix that many products share is put in the order in which they read it, once.
int64_t packed_size(int64_t rows, int64_t columns);
void pack_matrix(const Matrix& right, Real* packed);
void multiply_packed(const Matrix& left, const Real* packed, const Real* bias, const Matrix& result);

// Dense, as [output][input][tap] or as [output][tap][input].
struct Filters {
  Real* data;
  int64_t output_stride, input_stride, tap_stride;
};

// `target` is the output, or the input's gradient from the output's.
void convolve(const Window&, Towards, const Matrix& source, const Filters&, const Real* bias, const Matrix& target);
void filter_gradient(const Window&, const Matrix& input, const Matrix& gradient, const Filters& result);

// For groups with `width` inputs and as many outputs, if they are narrow. Filters are [channel][input][tap].
bool are_groups_narrow(int64_t width);
void convolve_channels(const Window&, Towards, int64_t width, const Matrix& source, const Real* filters,
                       const Real* bias, const Matrix& target);
void channel_filter_gradient(const Window&, int64_t width, const Matrix& input, const Matrix& gradient, Real* result);

// The mean of each window, padding included; or the input's gradient from the output's.
void average_windows(const Window&, Towards, const Matrix& source, const Matrix& target);

void sum_rows(const Matrix&, Real* sums);

// Both have a column stride of 1.
void copy_transposed(const Matrix& from, const Matrix& to);

// All that has no strides here is dense, as [step][sample][feature].
struct Recurrence {
  int64_t steps, batch;
  bool is_reversed;
  Matrix weights;  // From the hidden state to the gates.
  Real* saved;
  Real *hidden, *cell;  // From the first state to the last; or from the last one's gradients to the first's.
};

// `gates` are the input's share of their sums. `bias` and `of_outputs` may be null.
void run_lstm(const Recurrence&, const Real* gates, const Real* bias, Real* outputs);
void run_lstm_backward(const Recurrence&, const Real* of_outputs, Real* of_gates);
void run_gru(const Recurrence&, const Real* gates, const Real* bias, Real* outputs);
void run_gru_backward(const Recurrence&, const Real* of_outputs, Real* of_gates, Real* of_sums);
