// The operators that opweave adds to PyTorch's. Their schemas are in capture/operators.py.
#pragma once

#include <torch/library.h>

#include "operators/attention.h"
#include "operators/buckets.h"
#include "operators/conditions.h"
#include "operators/convolutions.h"
#include "operators/counters.h"
#include "operators/dropout_attention.h"
#include "operators/edges.h"
#include "operators/layouts.h"
#include "operators/loops.h"
#include "operators/normalisation.h"
#include "operators/precisions.h"
#include "operators/products.h"
#include "operators/random.h"
#include "operators/recurrences.h"
#include "operators/update.h"

namespace opweave {

inline void gate() {}

TORCH_LIBRARY_IMPL(opweave, CompositeExplicitAutograd, library) {
  library.impl("update", update_parameter);
  library.impl("fill_bucket", fill_bucket);
  library.impl("update_from_bucket", update_from_bucket);
  library.impl("matmul", ByPrecision<matmul<float>, matmul<double>>::call);
  library.impl("addmm", ByPrecision<addmm<float>, addmm<double>>::call);
  library.impl("addmm_", addmm_);
  library.impl("pack", pack);
  library.impl("packed_floats", packed_floats);
  library.impl("packed_matmul", packed_matmul);
  library.impl("onednn_matmul", onednn_matmul);
  library.impl("onednn_addmm", onednn_addmm);
  library.impl("convolution", ByPrecision<convolution<float>, convolution<double>>::call);
  library.impl("convolution_backward", ByPrecision<convolution_backward<float>, convolution_backward<double>>::call);
  library.impl("blas_convolution", blas_convolution);
  library.impl("blas_convolution_backward", blas_convolution_backward);
  library.impl("avg_pool2d", ByPrecision<avg_pool2d<float>, avg_pool2d<double>>::call);
  library.impl("avg_pool2d_backward", ByPrecision<avg_pool2d_backward<float>, avg_pool2d_backward<double>>::call);
  library.impl("batch_norm", fused_batch_norm);
  library.impl("batch_norm_backward", fused_batch_norm_backward);
  library.impl("group_norm", group_norm_of);
  library.impl("group_norm_backward", group_norm_gradient);
  library.impl("attention", ByPrecision<attention>::call);
  library.impl("attention_backward", ByPrecision<attention_backward>::call);
  library.impl("dropout_attention", dropout_attention);
  library.impl("dropout_attention_backward", dropout_attention_backward);
  library.impl("lstm", lstm<false>);
  library.impl("lstm_backward", lstm_backward<false>);
  library.impl("gru", gru<false>);
  library.impl("gru_backward", gru_backward<false>);
  library.impl("fused_lstm", lstm<true>);
  library.impl("fused_lstm_backward", lstm_backward<true>);
  library.impl("fused_gru", gru<true>);
  library.impl("fused_gru_backward", gru_backward<true>);
  library.impl("sum_over_edges", sum_over_edges);
  library.impl("transposing_clone", transposing_clone);
  library.impl("column_sum", column_sum);
  library.impl("call_loop", call_loop);
  library.impl("bernoulli_", bernoulli);
  library.impl("require", require);
  library.impl("gate", gate);
  library.impl("raise_counter", raise_counter);
  library.impl("await_counter", await_counter);
}

}  // namespace opweave
