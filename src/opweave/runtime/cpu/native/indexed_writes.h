// For reproducible runs. PyTorch's threads add to a repeated index in whichever order they arrive, as in the backward
// pass of `x[indices]`. Here those operators get one thread, in eager code too.
#pragma once

#include <ATen/Parallel.h>
#include <ATen/ops/_index_put_impl_cpu_dispatch.h>
#include <ATen/ops/put_cpu_dispatch.h>
#include <torch/library.h>

#include "kernels/parallel.h"

namespace opweave {

class OneThread {
 public:
  OneThread() : before_(at::get_num_threads()) { omp_set_num_threads(1); }
  ~OneThread() { omp_set_num_threads(before_); }

 private:
  const int before_;
};

inline at::Tensor& index_put_in_order(at::Tensor& self, const c10::List<std::optional<at::Tensor>>& indices,
                                      const at::Tensor& values, bool accumulate, bool unsafe) {
  const OneThread one_thread;
  return at::cpu::_index_put_impl_(self, indices, values, accumulate, unsafe);
}

inline at::Tensor& put_in_order(at::Tensor& self, const at::Tensor& index, const at::Tensor& source, bool accumulate) {
  const OneThread one_thread;
  return at::cpu::put_(self, index, source, accumulate);
}

// For the rest of the process.
inline void order_indexed_writes() {
  [[maybe_unused]] static const torch::Library* registered = [] {
    struct : c10::WarningHandler {
      void process(const c10::Warning&) override {}
    } silence;
    const c10::WarningUtils::WarningHandlerGuard guard(&silence);  // PyTorch warns when a kernel is replaced.
    auto* library = new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CPU, __FILE__, __LINE__);
    library->impl("_index_put_impl_", index_put_in_order);
    library->impl("put_", put_in_order);
    return library;
  }();
}

}  // namespace opweave
