// What a settled call leaves to C++: the optimizers' state, the checks on its leaves, their gradients, and the timing.
#pragma once

#include <torch/csrc/autograd/variable.h>

namespace opweave {

class Binding {
 public:
  Binding() = default;

  // `leaves` has three words for each: its position, whether its gradient is dropped, and whether it gets one.
  Binding(const std::vector<at::Tensor>& state, int64_t first_gradient, const std::vector<int64_t>& leaves)
      : first_gradient_(first_gradient) {
    for (const at::Tensor& tensor : state) state_.emplace_back(tensor.getIntrusivePtr());
    for (size_t i = 0; i + 2 < leaves.size(); i += 3) {
      leaves_.push_back({leaves[i], leaves[i + 1] != 0, leaves[i + 2] != 0});
    }
  }

  // Appends the state. False if some of it is gone, or if a leaf needs more than its `.grad` set.
  bool complete(std::vector<at::Tensor>& inputs) const {
    for (const Leaf& leaf : leaves_) {
      if (!is_plain(inputs.at(leaf.position), leaf.drops_gradient)) return false;
    }
    for (const auto& weak : state_) {
      auto tensor = weak.lock();
      if (!tensor) return false;
      inputs.emplace_back(std::move(tensor));
    }
    return true;
  }

  // Their memory is needed for the new ones.
  void drop_gradients(const std::vector<at::Tensor>& inputs) const {
    for (const Leaf& leaf : leaves_) {
      if (leaf.drops_gradient) inputs[leaf.position].mutable_grad().reset();
    }
  }

  // Takes the gradients out of `outputs`, which they end.
  void deliver_gradients(const std::vector<at::Tensor>& inputs, std::vector<at::Tensor>& outputs) const {
    size_t next = first_gradient_;
    for (const Leaf& leaf : leaves_) {
      if (leaf.gets_gradient) inputs[leaf.position].mutable_grad() = std::move(outputs.at(next++));
    }
    outputs.resize(first_gradient_);
  }

  void note_run(double seconds) { runs_s_.push_back(seconds); }

  // How long each run took since this was last asked.
  std::vector<double> take_runs_s() { return std::exchange(runs_s_, {}); }

 private:
  struct Leaf {
    int64_t position;
    bool drops_gradient, gets_gradient;
  };

  // It errs towards no: Python can then look more closely.
  static bool is_plain(const at::Tensor& tensor, bool may_have_gradient) {
    const auto* meta = torch::autograd::impl::get_autograd_meta(tensor);
    if (!meta) return true;
    const bool may_have_hooks =
        !meta->hooks_.empty() || meta->post_acc_grad_hooks_ || !meta->grad_accumulator_.expired();
    return !meta->grad_fn_ && !may_have_hooks && (may_have_gradient || !meta->grad_.defined());
  }

  // Weak, so that state which the optimizer replaces is freed at once.
  std::vector<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>> state_;
  int64_t first_gradient_ = 0;
  std::vector<Leaf> leaves_;
  std::vector<double> runs_s_;
};

}  // namespace opweave
