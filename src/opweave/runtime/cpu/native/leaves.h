// Hands gradients to their leaves without a Python object for each.
#pragma once

#include <torch/csrc/autograd/variable.h>

namespace opweave {

// Whether setting `.grad` is all that autograd would do. It errs towards no: Python can then look more closely.
inline bool is_fresh_leaf(const at::Tensor& tensor) {
  const auto* meta = torch::autograd::impl::get_autograd_meta(tensor);
  return meta && meta->requires_grad_ && !meta->grad_fn_ && !meta->grad_.defined() && meta->hooks_.empty() &&
         !meta->post_acc_grad_hooks_ && meta->grad_accumulator_.expired();
}

// Which inputs get which outputs as their gradients: the first such output, then the inputs' positions.
class Delivery {
 public:
  explicit Delivery(const std::optional<at::Tensor>& words) {
    if (!words) return;
    const auto* first = words->const_data_ptr<int64_t>();
    first_output_ = *first;
    leaves_ = {first + 1, first + words->numel()};
  }

  bool suits(const std::vector<at::Tensor>& inputs) const {
    std::vector<const void*> seen;
    seen.reserve(leaves_.size());
    for (int64_t leaf : leaves_) {
      if (!is_fresh_leaf(inputs.at(leaf))) return false;
      seen.push_back(inputs[leaf].unsafeGetTensorImpl());
    }
    std::sort(seen.begin(), seen.end());
    return std::adjacent_find(seen.begin(), seen.end()) == seen.end();
  }

  // Takes the gradients out of `outputs`.
  void make(const std::vector<at::Tensor>& inputs, std::vector<at::Tensor>& outputs) const {
    const auto first = outputs.begin() + first_output_;
    for (size_t i = 0; i < leaves_.size(); ++i) inputs[leaves_[i]].mutable_grad() = std::move(first[i]);
    outputs.erase(first, first + leaves_.size());
  }

 private:
  int64_t first_output_ = 0;
  c10::IntArrayRef leaves_;
};

}  // namespace opweave
