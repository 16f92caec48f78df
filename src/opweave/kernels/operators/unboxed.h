// Calls the `out=` form of one of ATen's operators, with arguments that were unboxed once.
#pragma once

#include <span>

#include "direct.h"

namespace opweave {

// It takes each of the site's tensors.
using TensorCall = std::function<void(std::span<Tensor>)>;

template <typename T>
struct Argument {
  Argument(const CallSite& site, size_t position) : value(site.arguments[position].to<std::decay_t<T>>()) {}
  const auto& from(std::span<Tensor>) const { return value; }
  std::decay_t<T> value;
};

template <>
struct Argument<Sizes> {
  Argument(const CallSite& site, size_t position) : values(site.arguments[position].toIntVector()) {}
  Sizes from(std::span<Tensor>) const { return values; }
  std::vector<int64_t> values;
};

template <>
struct Argument<c10::SymIntArrayRef> : Argument<Sizes> {
  using Argument<Sizes>::Argument;
  c10::SymIntArrayRef from(std::span<Tensor>) const { return c10::fromIntArrayRefKnownNonNegative(values); }
};

template <>
struct Argument<const Tensor&> {
  Argument(const CallSite& site, size_t position) : index(site.firsts[position]) {
    TORCH_CHECK(index >= 0, "an operator lacks a tensor");
  }
  const Tensor& from(std::span<Tensor> tensors) const { return tensors[index]; }
  int index;
};

// The results follow the other arguments.
template <>
struct Argument<Tensor&> {
  Argument(const CallSite& site, size_t position) : index(site.first_result + position - site.arguments.size()) {}
  Tensor& from(std::span<Tensor> tensors) const { return tensors[index]; }
  int index;
};

// For an operator that takes no other tensors.
template <>
struct Argument<const at::ITensorListRef&> {
  Argument(const CallSite& site, size_t) : count(site.first_result) {}
  at::TensorList from(std::span<Tensor> tensors) const { return {tensors.data(), count}; }
  size_t count;
};

template <typename Result, typename... Types>
TensorCall bound(Result (*function)(Types...), const CallSite& site) {
  size_t position = 0;
  const std::tuple<Argument<Types>...> arguments{Argument<Types>(site, position++)...};
  return [function, arguments](std::span<Tensor> tensors) {
    std::apply([&](const auto&... each) { function(each.from(tensors)...); }, arguments);
  };
}

template <typename Operator>
TensorCall unboxed(const CallSite& site) {
  return bound(&Operator::call, site);
}

}  // namespace opweave
