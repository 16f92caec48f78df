// One instruction with its chosen kernel, called in the cheapest way that the kernel allows: with pointers, with
// unboxed tensors, or through the dispatcher. Views of the block are made once and kept.
#pragma once

#include "buffers.h"
#include "kernels/placing.h"

namespace opweave {

class Call {
 public:
  Call(const Instruction& instruction, int kernel, const Buffers& buffers)
      : instruction_(instruction), kernel_(instruction.kernels.at(kernel)) {
    for (const auto& operand : instruction.operands) {
      for (const Ref& ref : operand.refs) refs_.push_back(&ref);
    }
    first_result_ = refs_.size();
    for (const Ref& ref : instruction.results) refs_.push_back(&ref);
    for (int buffer : instruction.buffers) {
      if (!buffers.is_in_block(buffer)) counted_.push_back(buffer);
    }
  }

  void run(Buffers& buffers, int64_t resizings) {
    begin(buffers, resizings);
    if (direct_) {
      run_directly(buffers);
    } else if (unboxed_) {
      run_unboxed(buffers);
    } else {
      run_boxed(buffers);
    }
    end(buffers);
  }

  // Makes its results, and returns how many rows it has.
  int64_t open_tiles(Buffers& buffers, int64_t resizings, int tiles) {
    is_in_tiles_ = true;
    begin(buffers, resizings);
    TORCH_CHECK(tiled_, "an operator cannot run in tiles");
    for (size_t i = first_result_; i < refs_.size(); ++i) {
      if (!overwrites_an_operand(i)) buffers.allocate(*refs_[i]);
    }
    tiled_->open(tiles);
    tiles_left_ = tiles;
    return tiled_->rows();
  }

  void run_tile(Buffers& buffers, const Tile& tile) {
    const Pointers data = pointers(buffers);
    tiled_->run(data.data(), tile);
    if (--tiles_left_ > 0) return;
    tiled_->finish(data.data());
    end(buffers);
  }

 private:
  using Pointers = c10::SmallVector<char*, 32>;

  void begin(Buffers& buffers, int64_t resizings) {
    if (prepared_at_ < 0 || (instruction_.changes_size && prepared_at_ != resizings)) prepare(buffers, resizings);
    for (size_t i = first_result_; i < refs_.size() && buffers.has_guards(); ++i) {
      if (buffers.is_in_block(refs_[i]->buffer) && !overwrites_an_operand(i)) buffers.set_guard(refs_[i]->buffer);
    }
  }

  void end(Buffers& buffers) const {
    for (size_t i = 0; i < refs_.size() && buffers.has_guards(); ++i) {
      if (buffers.is_in_block(refs_[i]->buffer)) buffers.check_guard(refs_[i]->buffer);
    }
    for (int buffer : counted_) buffers.count_use(buffer);
  }

  bool overwrites_an_operand(size_t result) const {
    auto is_its_buffer = [&](const Ref* ref) { return ref->buffer == refs_[result]->buffer; };
    return std::any_of(refs_.begin(), refs_.begin() + first_result_, is_its_buffer);
  }

  void prepare(const Buffers& buffers, int64_t resizings) {
    CallSite site{instruction_.arguments, {}, std::vector<int>(instruction_.arguments.size(), -1), int(first_result_)};
    int first = 0;
    for (const auto& operand : instruction_.operands) {
      site.firsts[operand.position] = std::exchange(first, first + operand.refs.size());
    }
    offsets_bytes_.clear();
    bool has_only_buffers = true;
    for (const Ref* ref : refs_) {
      TORCH_CHECK(!buffers.is_in_block(ref->buffer) || buffers.has_room_for(*ref), "a buffer has outgrown its room");
      site.tensors.push_back({ref->dtype, ref->sizes, ref->strides});
      offsets_bytes_.push_back(ref->offset * c10::elementSize(ref->dtype));
      has_only_buffers = has_only_buffers && ref->buffer >= 0;
    }
    const auto found = placing_kernels().find(c10::toString(kernel_.operator_name()));
    const Placing placing = has_only_buffers && found != placing_kernels().end() ? found->second : Placing{};
    direct_ = placing.direct ? placing.direct(site) : DirectCall();
    unboxed_ = placing.unboxed ? placing.unboxed(site) : TensorCall();
    tiled_ = placing.tiled && is_in_tiles_ ? placing.tiled(site) : nullptr;
    views_.clear();
    prepared_at_ = resizings;
  }

  Pointers pointers(const Buffers& buffers) const {
    Pointers data;
    for (size_t i = 0; i < refs_.size(); ++i) data.push_back(buffers.start_of(refs_[i]->buffer) + offsets_bytes_[i]);
    return data;
  }

  void run_directly(Buffers& buffers) {
    for (const Ref& result : instruction_.results) buffers.allocate(result);
    direct_(pointers(buffers).data());
  }

  void run_unboxed(Buffers& buffers) {
    for (const Ref& result : instruction_.results) buffers.allocate(result);
    view_block(buffers);
    c10::SmallVector<Tensor, 6> tensors;
    for (size_t i = 0; i < refs_.size(); ++i) tensors.push_back(tensor_at(i, buffers));
    unboxed_({tensors.data(), tensors.size()});
  }

  void run_boxed(Buffers& buffers) {
    view_block(buffers);
    torch::jit::Stack stack = instruction_.arguments;
    size_t next = 0;
    for (const auto& operand : instruction_.operands) {
      stack[operand.position] = gather(operand, std::exchange(next, next + operand.refs.size()), buffers);
    }
    for (int buffer : counted_) buffers.drop_if_last_use(buffer);
    {
      const Destinations offered{std::span<const Tensor>(views_).subspan(first_result_)};
      kernel_.callBoxed(stack);
    }
    auto keep = [&](Tensor tensor) {
      TORCH_CHECK(next < refs_.size(), "an operator returned more tensors than when it was captured");
      if (refs_[next]->buffer >= 0) keep_result(next, std::move(tensor), buffers);
      ++next;
    };
    for (auto& value : stack) {
      if (value.isList()) {
        for (const auto& item : value.toListRef()) keep(item.isTensor() ? item.toTensor() : Tensor());
      } else {
        keep(value.isTensor() ? std::move(value).toTensor() : Tensor());
      }
    }
    TORCH_CHECK(next == refs_.size(), "an operator returned fewer tensors than when it was captured");
  }

  void view_block(const Buffers& buffers) {
    if (views_.size() == refs_.size() && viewed_block_ == buffers.block()) return;
    views_.assign(refs_.size(), {});
    std::map<int, c10::Storage> storages;  // Operators tell aliases by these.
    for (size_t i = 0; i < refs_.size(); ++i) {
      const int buffer = refs_[i]->buffer;
      if (!buffers.is_in_block(buffer)) continue;
      if (!storages.contains(buffer)) storages[buffer] = buffers.storage_in_block(buffer);
      views_[i] = Buffers::view_of(storages[buffer], *refs_[i], 0);
    }
    viewed_block_ = buffers.block();
  }

  Tensor tensor_at(size_t i, const Buffers& buffers) const {
    return views_[i].defined() ? views_[i] : buffers.view(*refs_[i]);
  }

  c10::IValue gather(const Instruction::Operand& operand, size_t first, const Buffers& buffers) const {
    auto item = [&](size_t i) {
      if (operand.refs[i].buffer >= 0) return tensor_at(first + i, buffers);
      // An empty constant is an output that the operator will resize, so each run needs its own.
      const auto& constant = operand.constants[i];
      return constant.defined() && constant.numel() == 0 ? constant.clone() : constant;
    };
    if (operand.kind == Instruction::kTensor) return item(0);
    if (operand.kind == Instruction::kTensorList) {
      c10::List<Tensor> tensors;
      for (size_t i = 0; i < operand.refs.size(); ++i) tensors.push_back(item(i));
      return tensors;
    }
    c10::List<MaybeTensor> tensors;
    for (size_t i = 0; i < operand.refs.size(); ++i) {
      auto tensor = item(i);
      tensors.push_back(tensor.defined() ? std::optional(tensor) : std::nullopt);
    }
    return tensors;
  }

  // Every view assumes the declared strides and memory of its own, whatever the kernel chose to return.
  void keep_result(size_t i, Tensor tensor, Buffers& buffers) const {
    const Ref& declared = *refs_[i];
    TORCH_CHECK(tensor.defined() && tensor.sizes() == declared.sizes && tensor.scalar_type() == declared.dtype,
                "an operator's result no longer has the shape and type it was captured with");
    if (views_[i].defined()) {
      if (!tensor.is_same(views_[i])) views_[i].copy_(tensor);
    } else if (declared.describes(tensor) && tensor.storage().use_count() == 1 && !tensor._is_zerotensor()) {
      buffers.keep(declared, std::move(tensor));
    } else {
      Tensor copy = at::detail::empty_strided_cpu(declared.sizes, declared.strides, declared.dtype);
      buffers.keep(declared, copy.copy_(tensor));
    }
  }

  const Instruction& instruction_;
  const c10::OperatorHandle& kernel_;
  std::vector<const Ref*> refs_;  // The operands, and then the results.
  size_t first_result_;
  std::vector<int> counted_;  // The buffers that it touches outside the block.

  int64_t prepared_at_ = -1;
  DirectCall direct_;
  TensorCall unboxed_;
  bool is_in_tiles_ = false;
  std::unique_ptr<TiledCall> tiled_;
  std::atomic<int> tiles_left_{0};
  std::vector<int64_t> offsets_bytes_;  // By ref, as is the next.
  std::vector<Tensor> views_;           // Undefined outside the block.
  const char* viewed_block_ = nullptr;
};

}  // namespace opweave
