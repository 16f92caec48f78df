// One pass over a parameter for each of torch.optim's five classic rules, in the order of their arithmetic.
// PyTorch's own fused kernels lack RMSprop and take their settings as constants; here they change every step.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "../parallel.h"
#include "kernels.h"

namespace opweave {

// Turns run-time switches into compile-time ones, so that the loops vectorise.
template <typename Body>
void specialise(bool flag, Body body) {
  flag ? body(std::true_type{}) : body(std::false_type{});
}

template <typename T>
T lerp(T from, T to, T weight) {
  return weight < T(0.5) ? from + weight * (to - from) : to - (to - from) * (1 - weight);
}

// Calls `rule(i, parameter, gradient)`, which returns the new parameter.
template <typename T, typename ElementRule>
void each_element(const Slices<T>& at, int64_t begin, int64_t end, double maximize, double decay, ElementRule rule) {
  T* parameter = at.parameter;
  const T* gradient = at.gradient;
  const T sign = maximize ? -1 : 1, weight_decay = decay;
  specialise(decay != 0, [=](auto decays) {
#pragma omp simd
    for (int64_t i = begin; i < end; ++i) {
      T grad = sign * gradient[i];
      if constexpr (decays) grad += weight_decay * parameter[i];
      parameter[i] = rule(i, parameter[i], grad);
    }
  });
}

template <typename T>
void sgd(const Slices<T>& at, int64_t begin, int64_t end, const Settings& s) {
  const T lr = s.lr, momentum = s.first, undamped = 1 - s.second;
  T* velocity = at.state[0];
  if (!velocity) {
    return each_element(at, begin, end, s.maximize, s.weight_decay, [=](int64_t, T p, T g) { return p - lr * g; });
  }
  specialise(s.third != 0, [&](auto nesterov) {
    each_element(at, begin, end, s.maximize, s.weight_decay, [=](int64_t i, T p, T g) {
      const T v = velocity[i] = velocity[i] * momentum + undamped * g;
      return p - lr * (nesterov ? g + momentum * v : v);
    });
  });
}

template <typename T>
void adam(const Slices<T>& at, int64_t begin, int64_t end, const Settings& s, double step) {
  const bool decoupled = s.third != 0;
  const T mean_rate = 1 - s.first, beta2 = s.second, square_rate = 1 - s.second, eps = s.eps;
  const T step_size = s.lr / (1 - std::pow(s.first, step)), correction = 1 / std::sqrt(1 - std::pow(s.second, step));
  const T kept = decoupled ? 1 - s.lr * s.weight_decay : 1;
  T *mean = at.state[0], *square = at.state[1], *largest = at.state[2];
  specialise(largest, [&](auto amsgrad) {
    each_element(at, begin, end, s.maximize, decoupled ? 0 : s.weight_decay, [=](int64_t i, T p, T g) {
      const T m = mean[i] = lerp(mean[i], g, mean_rate);
      T v = square[i] = square[i] * beta2 + square_rate * g * g;
      if constexpr (amsgrad) v = largest[i] = largest[i] > v || largest[i] != largest[i] ? largest[i] : v;
      return p * kept - step_size * m / (std::sqrt(v) * correction + eps);
    });
  });
}

template <typename T>
void rmsprop(const Slices<T>& at, int64_t begin, int64_t end, const Settings& s) {
  const T lr = s.lr, alpha = s.first, rate = 1 - s.first, momentum = s.second, eps = s.eps;
  T *square = at.state[0], *mean = at.state[1], *velocity = at.state[2];
  specialise(mean, [&](auto centered) {
    specialise(velocity, [&](auto has_momentum) {
      each_element(at, begin, end, s.maximize, s.weight_decay, [=](int64_t i, T p, T g) {
        T v = square[i] = square[i] * alpha + rate * g * g;
        if constexpr (centered) {
          const T m = mean[i] = lerp(mean[i], g, rate);
          v -= m * m;
        }
        const T scale = std::sqrt(v) + eps;
        if constexpr (has_momentum) return p - lr * (velocity[i] = velocity[i] * momentum + g / scale);
        return p - lr * g / scale;
      });
    });
  });
}

template <typename T>
void adagrad(const Slices<T>& at, int64_t begin, int64_t end, const Settings& s, double step) {
  const T lr = s.lr / (1 + (step - 1) * s.first), eps = s.eps;
  T* sum = at.state[0];
  each_element(at, begin, end, s.maximize, s.weight_decay,
               [=](int64_t i, T p, T g) { return p - lr * g / (std::sqrt(sum[i] += g * g) + eps); });
}

template <typename T>
void update(Rule rule, const Slices<T>& at, int64_t count, const Settings& settings, double step) {
  in_parallel(count, 1, [&](int64_t begin, int64_t end) {
    switch (rule) {
      case kSgd:
        return sgd(at, begin, end, settings);
      case kAdam:
        return adam(at, begin, end, settings, step);
      case kRmsprop:
        return rmsprop(at, begin, end, settings);
      case kAdagrad:
        return adagrad(at, begin, end, settings, step);
    }
  });
}

template void update(Rule, const Slices<float>&, int64_t, const Settings&, double);
template void update(Rule, const Slices<double>&, int64_t, const Settings&, double);

}  // namespace opweave
