// One parameter's update.
#pragma once

#include "tensors.h"

namespace opweave {

inline bool walks_alike(const Tensor& a, const Tensor& b) {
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
  update(rule, slices, parameter.numel(), settings, step);
}

inline void update_parameter(const Tensor& parameter, const Tensor& gradient, const std::optional<Tensor>& step,
                             const std::optional<Tensor>& first, const std::optional<Tensor>& second,
                             const std::optional<Tensor>& third, const Tensor& settings, int64_t rule) {
  const std::optional<Tensor>* state[] = {&first, &second, &third};
  bool alike = parameter.is_non_overlapping_and_dense() && walks_alike(parameter, gradient);
  for (auto* tensor : state) alike = alike && (!*tensor || walks_alike(parameter, **tensor));
  TORCH_CHECK(alike, "a parameter, its gradient and its optimizer state must have one layout");
  TORCH_CHECK(settings.is_contiguous() && settings.nbytes() == sizeof(Settings), "malformed optimizer settings");
  const auto& row = *reinterpret_cast<const Settings*>(settings.const_data_ptr<double>());
  const double count = !step                               ? 0
                       : step->scalar_type() == at::kFloat ? count_step<float>(*step)
                                                           : count_step<double>(*step);
  auto apply = parameter.scalar_type() == at::kFloat ? update_as<float> : update_as<double>;
  apply(static_cast<Rule>(rule), parameter, gradient, state, row, count);
}

}  // namespace opweave
