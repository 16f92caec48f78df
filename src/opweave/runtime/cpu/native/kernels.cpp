// The operators that opweave adds to PyTorch's. Their schemas are in capture/operators.py.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <torch/library.h>

#include "patches.h"
#include "update.h"

namespace at::native {
// PyTorch uses this for reduced precision only, but in float32 it beats MKL on some processors.
__attribute__((weak)) void mkldnn_matmul(const Tensor&, const Tensor&, const Tensor& result, float beta, float alpha);
}  // namespace at::native

namespace opweave {
namespace {

using at::Tensor;

bool walks_alike(const Tensor& a, const Tensor& b) {
  if (a.scalar_type() != b.scalar_type() || a.sizes() != b.sizes()) return false;
  for (int64_t dim = 0; dim < a.dim(); ++dim) {
    if (a.size(dim) > 1 && a.stride(dim) != b.stride(dim)) return a.numel() == 0;
  }
  return true;
}

template <typename T>
double count_step(const Tensor& step) {
  return *step.mutable_data_ptr<T>() += 1;
}

template <typename T>
void update_as(Rule rule, const Tensor& parameter, const Tensor& gradient, const std::optional<Tensor>* state[3],
               const Settings& settings, double step) {
  Slices<T> slices{parameter.mutable_data_ptr<T>(), gradient.const_data_ptr<T>(), {}};
  for (int i = 0; i < 3; ++i) slices.state[i] = *state[i] ? (*state[i])->template mutable_data_ptr<T>() : nullptr;
  in_parallel(parameter.numel(), 1,
              [&](int64_t begin, int64_t end) { update(rule, slices, begin, end, settings, step); });
}

void update_parameter(const Tensor& parameter, const Tensor& gradient, const std::optional<Tensor>& step,
                      const std::optional<Tensor>& first, const std::optional<Tensor>& second,
                      const std::optional<Tensor>& third, const Tensor& settings, int64_t rule) {
  const std::optional<Tensor>* state[] = {&first, &second, &third};
  bool alike = parameter.is_non_overlapping_and_dense() && walks_alike(parameter, gradient);
  for (auto* tensor : state) alike = alike && (!*tensor || walks_alike(parameter, **tensor));
  TORCH_CHECK(alike, "a parameter, its gradient and its optimizer state must have one layout");
  TORCH_CHECK(settings.is_contiguous() && settings.nbytes() == sizeof(Settings), "malformed optimizer settings");
  const auto& row = *reinterpret_cast<const Settings*>(settings.const_data_ptr<double>());
  const double count = !step ? 0 : step->scalar_type() == at::kFloat ? count_step<float>(*step) : count_step<double>(*step);
  auto apply = parameter.scalar_type() == at::kFloat ? update_as<float> : update_as<double>;
  apply(static_cast<Rule>(rule), parameter, gradient, state, row, count);
}

// oneDNN is fast only on dense matrices, by rows or by columns.
Tensor dense(const Tensor& matrices) {
  return matrices.is_contiguous() || matrices.transpose(-1, -2).is_contiguous() ? matrices : matrices.contiguous();
}

Tensor empty_product(const Tensor& left, const Tensor& right) {
  auto sizes = left.sizes().vec();
  sizes.back() = right.size(-1);
  return at::detail::empty_cpu(sizes, left.scalar_type());
}

Tensor onednn_matmul(const Tensor& left, const Tensor& right) {
  Tensor result = empty_product(left, right);
  at::native::mkldnn_matmul(dense(left), dense(right), result, 0, 1);
  return result;
}

Tensor onednn_addmm(const Tensor& bias, const Tensor& left, const Tensor& right, const at::Scalar&, const at::Scalar&) {
  return onednn_matmul(left, right).add_(bias);  // Offered only where beta = alpha = 1.
}

Patches patches_of(const Tensor& input, const Tensor& weight, at::IntArrayRef stride, at::IntArrayRef padding) {
  return {input.size(0),
          input.size(1),
          {input.size(2), weight.size(2), stride.front(), padding.front()},
          {input.size(3), weight.size(3), stride.back(), padding.back()}};
}

Tensor as_matrix(const Tensor& image, int64_t columns) { return image.permute({0, 2, 3, 1}).reshape({-1, columns}); }

Tensor as_image(const Tensor& matrix, at::IntArrayRef sizes) {
  return matrix.view({sizes[0], sizes[2], sizes[3], sizes[1]}).permute({0, 3, 1, 2});
}

Tensor patch_matrix(const Tensor& input, const Patches& patches) {
  Tensor pixels = as_matrix(input, patches.channels).contiguous();
  if (patches.are_pixels()) return pixels;
  Tensor matrix = at::detail::empty_cpu({patches.rows(), patches.columns()}, at::kFloat);
  patches.gather(pixels.const_data_ptr<float>(), matrix.mutable_data_ptr<float>());
  return matrix;
}

// These two are offered only for plain 2-D convolutions: one group, no dilation, not transposed.
Tensor product_convolution(const Tensor& input, const Tensor& weight, const std::optional<Tensor>& bias,
                           at::IntArrayRef stride, at::IntArrayRef padding, at::IntArrayRef, bool, at::IntArrayRef,
                           int64_t) {
  const Patches patches = patches_of(input, weight, stride, padding);
  Tensor output = onednn_matmul(patch_matrix(input, patches), as_matrix(weight, patches.columns()).t());
  if (bias) output.add_(*bias);
  return as_image(output, {patches.batch, weight.size(0), patches.y.output(), patches.x.output()});
}

std::tuple<Tensor, Tensor, Tensor> product_convolution_backward(
    const Tensor& gradient, const Tensor& input, const Tensor& weight, at::OptionalIntArrayRef, at::IntArrayRef stride,
    at::IntArrayRef padding, at::IntArrayRef, bool, at::IntArrayRef, int64_t, std::array<bool, 3> wanted) {
  const Patches patches = patches_of(input, weight, stride, padding);
  const Tensor rows = as_matrix(gradient, weight.size(0));
  Tensor of_input, of_weight;
  if (wanted[0]) {
    of_input = onednn_matmul(rows, as_matrix(weight, patches.columns()));
    if (!patches.are_pixels()) {
      Tensor pixels = Tensor(at::detail::empty_cpu({input.numel()}, at::kFloat)).zero_();
      patches.scatter(of_input.const_data_ptr<float>(), pixels.mutable_data_ptr<float>());
      of_input = pixels;
    }
    of_input = as_image(of_input, input.sizes());
  }
  if (wanted[1]) of_weight = as_image(onednn_matmul(rows.t(), patch_matrix(input, patches)), weight.sizes());
  return {of_input, of_weight, wanted[2] ? rows.sum(at::IntArrayRef{0}) : Tensor()};
}

bool has_onednn_matmul() { return &at::native::mkldnn_matmul != nullptr; }

void gate() {}

Tensor get_random_state() {
  auto generator = at::detail::getDefaultCPUGenerator();
  std::lock_guard lock(generator.mutex());
  return generator.get_state();
}

void set_random_state(const Tensor& state) {
  auto generator = at::detail::getDefaultCPUGenerator();
  std::lock_guard lock(generator.mutex());
  generator.set_state(state);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(opweave, library) { library.def("has_onednn_matmul", has_onednn_matmul); }

TORCH_LIBRARY_IMPL(opweave, CompositeExplicitAutograd, library) {
  library.impl("update", update_parameter);
  library.impl("onednn_matmul", onednn_matmul);
  library.impl("onednn_addmm", onednn_addmm);
  library.impl("product_convolution", product_convolution);
  library.impl("product_convolution_backward", product_convolution_backward);
  library.impl("gate", gate);
  library.impl("get_random_state", get_random_state);
  library.impl("set_random_state", set_random_state);
}

}  // namespace opweave
