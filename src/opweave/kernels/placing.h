// The kernels that write their results where the executor says, by their operators' names.
#pragma once

#include <ATen/ops/addmm_ops.h>
#include <ATen/ops/avg_pool2d_backward_ops.h>
#include <ATen/ops/avg_pool2d_ops.h>
#include <ATen/ops/baddbmm_ops.h>
#include <ATen/ops/bmm_ops.h>
#include <ATen/ops/cat_ops.h>
#include <ATen/ops/gather_ops.h>
#include <ATen/ops/max_pool2d_with_indices_backward_ops.h>
#include <ATen/ops/max_pool2d_with_indices_ops.h>
#include <ATen/ops/mm_ops.h>
#include <ATen/ops/upsample_nearest2d_backward_ops.h>
#include <ATen/ops/upsample_nearest2d_ops.h>

#include <map>

#include "operators/loops.h"
#include "operators/products.h"
#include "operators/unboxed.h"
#include "operators/update.h"

namespace opweave {

// With none of these, the kernel is called through the dispatcher and takes its results from `destinations`.
struct Placing {
  DirectCall (*direct)(const CallSite&) = nullptr;
  TensorCall (*unboxed)(const CallSite&) = nullptr;
  std::unique_ptr<TiledCall> (*tiled)(const CallSite&) = nullptr;
};

template <typename Kind>
std::unique_ptr<TiledCall> tiled(const CallSite& site) {
  return std::make_unique<Kind>(site);
}

inline DirectCall direct_nothing(const CallSite&) {
  return [](char* const*) {};
}

inline const std::map<std::string, Placing>& placing_kernels() {
  namespace ops = at::_ops;  // It has a `std` of its own, so it cannot be opened.
  static const auto* kernels = new std::map<std::string, Placing>{
      {"opweave::call_loop", {direct_loop, nullptr, tiled<TiledLoop>}},
      {"opweave::matmul", {direct_product, nullptr, tiled_product}},
      {"opweave::addmm", {direct_product, nullptr, tiled_product}},
      {"opweave::packed_matmul", {direct_packed_product}},
      {"opweave::update", {direct_update}},
      {"opweave::gate", {direct_nothing}},
      {"aten::empty.memory_format", {direct_nothing}},
      {"aten::empty_like", {direct_nothing}},
      {"aten::empty_strided", {direct_nothing}},
      {"aten::new_empty", {direct_nothing}},
      {"aten::mm", {nullptr, unboxed<ops::mm_out>}},
      {"aten::addmm", {nullptr, unboxed<ops::addmm_out>}},
      {"aten::bmm", {nullptr, unboxed<ops::bmm_out>}},
      {"aten::baddbmm", {nullptr, unboxed<ops::baddbmm_out>}},
      {"aten::cat", {nullptr, unboxed<ops::cat_out>}},
      {"aten::gather", {nullptr, unboxed<ops::gather_out>}},
      {"aten::avg_pool2d", {nullptr, unboxed<ops::avg_pool2d_out>}},
      {"aten::avg_pool2d_backward", {nullptr, unboxed<ops::avg_pool2d_backward_grad_input>}},
      {"aten::max_pool2d_with_indices", {nullptr, unboxed<ops::max_pool2d_with_indices_out>}},
      {"aten::max_pool2d_with_indices_backward", {nullptr, unboxed<ops::max_pool2d_with_indices_backward_grad_input>}},
      {"aten::upsample_nearest2d", {nullptr, unboxed<ops::upsample_nearest2d_out>}},
      {"aten::upsample_nearest2d_backward", {nullptr, unboxed<ops::upsample_nearest2d_backward_grad_input>}},
      {"opweave::attention", {}},
      {"opweave::attention_backward", {}},
      {"opweave::avg_pool2d", {}},
      {"opweave::avg_pool2d_backward", {}},
      {"opweave::batch_norm", {}},
      {"opweave::batch_norm_backward", {}},
      {"opweave::convolution", {}},
      {"opweave::convolution_backward", {}},
      {"opweave::dropout_attention", {}},
      {"opweave::dropout_attention_backward", {}},
      {"opweave::group_norm", {}},
      {"opweave::group_norm_backward", {}},
      {"opweave::fused_gru", {}},
      {"opweave::fused_gru_backward", {}},
      {"opweave::fused_lstm", {}},
      {"opweave::fused_lstm_backward", {}},
      {"opweave::onednn_addmm", {}},
      {"opweave::onednn_matmul", {}},
      {"opweave::pack", {}},
      {"opweave::sum_over_edges", {}},
      {"opweave::transposing_clone", {}},
  };
  return *kernels;
}

}  // namespace opweave
