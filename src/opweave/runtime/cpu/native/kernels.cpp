// The operators that opweave adds to PyTorch's. Their schemas are in capture/operators.py.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <torch/library.h>

#include "update.h"

extern "C" {
void GOMP_parallel(void (*body)(void*), void* data, unsigned threads, unsigned flags);
int omp_get_thread_num();
int omp_get_num_threads();
int omp_get_max_threads();
}

namespace at::native {
// PyTorch uses this for reduced precision only, but in float32 it beats MKL on some processors.
__attribute__((weak)) void mkldnn_matmul(const Tensor&, const Tensor&, const Tensor& result, float beta, float alpha);
}  // namespace at::native

namespace opweave {
namespace {

using at::Tensor;

template <typename Body>
void in_parallel(int64_t count, Body body) {
  if (count < 16384 || omp_get_max_threads() == 1) return body(0, count);
  auto share = [&] {
    const int64_t each = (count / omp_get_num_threads() / 16 + 1) * 16, begin = each * omp_get_thread_num();
    if (begin < count) body(begin, std::min(count, begin + each));
  };
  GOMP_parallel([](void* data) { (*static_cast<decltype(share)*>(data))(); }, &share, 0, 0);
}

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
  in_parallel(parameter.numel(), [&](int64_t begin, int64_t end) { update(rule, slices, begin, end, settings, step); });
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
  library.impl("gate", gate);
  library.impl("get_random_state", get_random_state);
  library.impl("set_random_state", set_random_state);
}

}  // namespace opweave
