// One parameter's update.
#pragma once

#include <c10/core/Contiguity.h>

#include "direct.h"

namespace opweave {

inline bool walks_alike(const Tensor& a, const Tensor& b) { return Layout::of(a).walks_like(Layout::of(b)); }

// The arguments of `opweave::update`. Those that a rule does not use are null.
struct UpdatePointers {
  void *parameter, *gradient, *step, *state[3], *settings;
};

template <typename T>
double count_step(void* step) {
  return *static_cast<T*>(step) += 1;
}

template <typename T>
void update_as(Rule rule, const UpdatePointers& at, int64_t count, bool counts_in_floats) {
  Slices<T> slices{static_cast<T*>(at.parameter), static_cast<const T*>(at.gradient), {}};
  for (int i = 0; i < 3; ++i) slices.state[i] = static_cast<T*>(at.state[i]);
  const double step = !at.step ? 0 : counts_in_floats ? count_step<float>(at.step) : count_step<double>(at.step);
  update(rule, slices, count, *static_cast<const Settings*>(at.settings), step);
}

inline auto update_for(c10::ScalarType dtype) { return dtype == at::kFloat ? update_as<float> : update_as<double>; }

inline void update_parameter(const Tensor& parameter, const Tensor& gradient, const MaybeTensor& step,
                             const MaybeTensor& first, const MaybeTensor& second, const MaybeTensor& third,
                             const Tensor& settings, int64_t rule) {
  bool alike = parameter.is_non_overlapping_and_dense() && walks_alike(parameter, gradient);
  for (auto* tensor : {&first, &second, &third}) alike = alike && (!*tensor || walks_alike(parameter, **tensor));
  TORCH_CHECK(alike, "a parameter, its gradient and its optimizer state must have one layout");
  TORCH_CHECK(settings.is_contiguous() && settings.nbytes() == sizeof(Settings), "malformed optimizer settings");
  TORCH_CHECK(parameter.scalar_type() == at::kFloat || parameter.scalar_type() == at::kDouble, "not a float parameter");
  auto written = [](const MaybeTensor& tensor) { return tensor ? tensor->mutable_data_ptr() : nullptr; };
  const UpdatePointers at{parameter.mutable_data_ptr(),
                          const_cast<void*>(gradient.const_data_ptr()),
                          written(step),
                          {written(first), written(second), written(third)},
                          const_cast<double*>(settings.const_data_ptr<double>())};
  update_for(parameter.scalar_type())(Rule(rule), at, parameter.numel(), step && step->scalar_type() == at::kFloat);
}

inline DirectCall direct_update(const CallSite& site) {
  enum { kParameter, kGradient, kStep, kFirst, kSecond, kThird, kSettings, kRule };
  const Layout& parameter = site.tensors[kParameter];
  if (!c10::_compute_non_overlapping_and_dense(parameter.sizes, parameter.strides)) return {};
  for (int position : {kGradient, kFirst, kSecond, kThird}) {
    if (site.firsts[position] >= 0 && !parameter.walks_like(site.tensors[site.firsts[position]])) return {};
  }
  const bool counts_in_floats = site.firsts[kStep] >= 0 && site.tensors[site.firsts[kStep]].dtype == at::kFloat;
  return [apply = update_for(parameter.dtype), rule = Rule(site.arguments[kRule].toInt()), count = parameter.numel(),
          firsts = site.firsts, counts_in_floats](char* const* data) {
    auto of = [&](int position) -> void* { return firsts[position] < 0 ? nullptr : data[firsts[position]]; };
    apply(rule, {of(kParameter), of(kGradient), of(kStep), {of(kFirst), of(kSecond), of(kThird)}, of(kSettings)}, count,
          counts_in_floats);
  };
}

}  // namespace opweave
