// For capture/fake_results.py. Python cannot copy a tensor's symbolic layout without working it out again.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Allocator.h>

namespace opweave {

// A meta tensor with the layout of `model`, over the storage of `base` or over a new one.
inline at::Tensor laid_out_like(const at::Tensor& model, const std::optional<at::Tensor>& base) {
  auto copy = model.unsafeGetTensorImpl()->shallow_copy_and_detach(c10::VariableVersion(0), true);
  TORCH_CHECK(model.storage().device().is_meta(), "laid_out_like is for fake tensors");
  copy->set_storage_keep_dtype(base ? base->storage()
                                    : c10::Storage(c10::Storage::use_byte_size_t(), model.storage().sym_nbytes(),
                                                   c10::GetAllocator(c10::kMeta), true));
  return at::Tensor(std::move(copy));
}

}  // namespace opweave
