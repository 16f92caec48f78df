// The arithmetic of opweave's own kernels. It knows nothing of PyTorch, which keeps its build short.
// Each function uses the calling thread's OpenMP team.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace opweave {

// A 2-D convolution. Images are matrices with a row per pixel and adjacent channels.
struct Window {
  struct Axis {
    int64_t input, output, kernel, stride, padding, dilation;
  };
  int64_t batch;
  Axis y, x;

  int64_t taps() const { return y.kernel * x.kernel; }
};

enum class Towards { kOutput, kInput };

// What a layer keeps of each sample and step: the gates in PyTorch's order, and the state that the step began with. A
// GRU's fourth is the hidden state's share of the candidate, and it has no cell.
enum Saved { kAdmit, kForget, kCandidate, kShow, kHiddenBefore, kCellBefore, kSavedParts };
constexpr Saved kReset = kAdmit, kKeep = kForget, kHiddenShare = kShow;

inline namespace f32 {
using Real = float;
#include "any_precision.h"
}  // namespace f32

namespace f64 {
using Real = double;
#include "any_precision.h"
}  // namespace f64

// Values beyond a limit are held at it; with a slope, those below `low` are scaled instead. A NaN is no limit.
struct Activation {
  float low, high, slope;
};

// One value per column. Weight, bias and the running statistics may be null.
struct Normalisation {
  const float *weight, *bias;
  float *running_mean, *running_variance;
  float *mean, *inverse_deviation;
  float* affine;  // The scales, then the shifts, that led from input to activation.
};

// `residual` is added before the activation, unless its data is null.
void batch_norm(const Matrix& input, const Matrix& residual, const Normalisation&, double momentum, double eps,
                Activation, const Matrix& output);
// `of_input` may have no data, or be `gradient` itself.
void batch_norm_backward(const Matrix& gradient, const Matrix& input, const Normalisation&, Activation,
                         const Matrix& of_input, float* of_weight, float* of_bias);

// For one image. It takes `weight` and `bias` by channel, and `mean` and `inverse_deviation` by group.
void group_norm(const Matrix& input, int64_t groups, const Normalisation&, double eps, const Matrix& output);
void group_norm_backward(const Matrix& gradient, const Matrix& input, int64_t groups, const Normalisation&,
                         const Matrix& of_input, float* of_weight, float* of_bias);

// A matrix for each sample and head. One of its strides is 1; in results, that is the columns'.
struct Heads {
  Matrix first;
  int64_t sample_stride, head_stride;

  Matrix at(int64_t sample, int64_t head) const {
    Matrix own = first;
    own.data += sample * sample_stride + head * head_stride;
    return own;
  }
};

struct Attention {
  int64_t batch, heads, group;  // A group of heads shares its keys and values.
  Heads query, key, value;
  Heads mask;  // Added to the scores. It may have no data.
  float scale;
  bool is_causal;
};

// False if a value is not finite, or a score may be huge. The results then depend on the order of the work, so PyTorch
// must do it instead.
bool attend(const Attention&, const Heads& output, const Heads& log_sums);
bool attend_backward(const Attention&, const Heads& gradient, const Heads& output, const Heads& log_sums,
                     const Heads& of_query, const Heads& of_key, const Heads& of_value);

struct Dropout {
  const bool* kept;  // For each score, row-major.
  float factor;
  bool is_safe;  // A query that sees no key gets zeros, and not NaN.
};

// The same with dropout. Each head has keys of its own.
bool attend(const Attention&, const Dropout&, const Heads& output);
bool attend_backward(const Attention&, const Dropout&, const Heads& gradient, const Heads& of_query,
                     const Heads& of_key, const Heads& of_value);

struct Indices {
  const int64_t* data;
  int64_t stride;

  int64_t operator[](int64_t index) const { return data[index * stride]; }
};

// Without data for `sources`, each edge has a row of its own. Each weight is for an equal share of the columns.
struct Edges {
  int64_t count;
  Indices sources, targets;
  Matrix weights;  // May have no data.
};

// sums[target] = start[target] + the sum of weight * rows[source]. `start` may have no data.
// False, with nothing done, if an index is negative or too large.
bool add_over_edges(const Edges&, const Matrix& rows, const Matrix& start, const Matrix& sums);

// What kernels/loops/source.py generates. `strides` has each tensor's for rows, and then each one's for columns.
// If it returns 1, it has met an invalid index and left that in `rejected`.
using LoopCode = int64_t (*)(char* const* data, const int64_t* strides, const int64_t* numbers, int64_t rows,
                             int64_t columns, void* scratch, int64_t* rejected);
constexpr size_t kMostLoopTensors = 160;

enum class TotalType { kNone, kFloat, kDouble, kBfloat16 };

struct LoopNest {
  struct Total {
    int64_t slot, count;
    TotalType type;
  };
  LoopCode code;
  bool needs_whole_rows;
  int64_t scratch_rows, weight;
  std::vector<int64_t> sizes;    // At least two.
  std::vector<int64_t> strides;  // In bytes: for each size, one for each tensor. A total's count doubles.
  std::vector<int64_t> numbers;
  std::vector<Total> totals;
};

// Returns the first invalid index, if there is one.
std::optional<int64_t> run_loop(const LoopNest&, char* const* data);

// The same in parts, for a loop that checks no index. Each part covers some rows, or some columns of a single row, and
// has `totals_pitch` doubles of its own in `sums`. `finish_totals` comes after all of them.
int64_t totals_pitch(const LoopNest&);
void run_loop_part(const LoopNest&, char* const* data, int64_t begin, int64_t end, double* sums);
void finish_totals(const LoopNest&, char* const* data, double* sums, int64_t parts);

// Ones and zeros, as PyTorch draws them from a Mersenne Twister with `unread` words left at the end of its state.
// For float and double.
template <typename T>
void draw_bernoulli(uint32_t* state, int& unread, double probability, T* values, int64_t count);

enum Rule { kSgd, kAdam, kRmsprop, kAdagrad };

// One row of the table that optimizers.py fills on every step.
struct Settings {
  double lr, weight_decay, maximize, eps;
  double first, second, third;  // By rule, as update.h names them.
};

// The state tensors a rule does not use are null.
template <typename T>
struct Slices {
  T* parameter;
  const T* gradient;
  T* state[3];
};

// For float and double.
template <typename T>
void update(Rule, const Slices<T>&, int64_t count, const Settings&, double step);

}  // namespace opweave
