// Where a run's buffers are: at an offset in the block, or else in a tensor that is freed after its last use.
//
// The plan's edges order every access to a slot: its producer writes it, users read it, the last one clears it.
#pragma once

#include "program.h"

namespace opweave {

class Buffers {
 public:
  Buffers(const Program& program, Reader& reader)
      : program_(program),
        block_bytes_(reader.next()),
        guard_bytes_(reader.next()),
        rooms_(program.uses.size()),
        slots_(program.uses.size()),
        uses_left_(program.uses.size()) {
    for (auto count = reader.next(); count > 0; --count) {
      Room& room = rooms_.at(reader.next());
      room = {reader.next(), reader.next()};
      TORCH_CHECK(room.offset + room.bytes + guard_bytes_ <= block_bytes_, "a buffer lies outside the block");
    }
    for (size_t buffer = 0; buffer < rooms_.size(); ++buffer) {
      if (program.uses[buffer] && !is_in_block(buffer)) outside_.push_back(buffer);
    }
  }

  // The `donated` inputs are left empty, so that their memory can be used again as soon as the program is done with it.
  void begin(const std::vector<at::Tensor>& inputs, c10::IntArrayRef donated, c10::DataPtr block) {
    block_ = std::move(block);
    for (int buffer : outside_) uses_left_[buffer].store(program_.uses[buffer], std::memory_order_relaxed);
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (program_.written[i]) inputs[i].mutable_data_ptr();  // A lazy copy must become a real one.
      if (program_.uses[program_.inputs[i].buffer]) slots_[program_.inputs[i].buffer] = inputs[i];
      input_storages_.push_back(inputs[i].storage());
    }
    for (int64_t i : donated) {
      const Ref& ref = program_.inputs.at(i);
      if (slots_[ref.buffer].defined()) slots_[ref.buffer] = new_view(ref);
      input_storages_[i] = {};
      inputs[i].set_();
    }
  }

  void end() {
    for (int buffer : outside_) slots_[buffer].reset();
    input_storages_.clear();
    block_.clear();
  }

  int64_t block_bytes() const { return block_bytes_; }
  char* block() const { return static_cast<char*>(block_.get()); }
  bool is_in_block(int buffer) const { return buffer >= 0 && rooms_[buffer].offset >= 0; }
  bool has_room_for(const Ref& ref) const { return ref.extent_bytes() <= rooms_[ref.buffer].bytes; }

  char* start_of(int buffer) const {
    if (is_in_block(buffer)) return block() + rooms_[buffer].offset;
    return static_cast<char*>(const_cast<void*>(slots_[buffer].const_data_ptr()));
  }

  // A result that takes its operand's place has its memory already.
  void allocate(const Ref& result) {
    if (is_in_block(result.buffer) || slots_[result.buffer].defined()) return;
    slots_[result.buffer] = at::detail::empty_strided_cpu(result.sizes, result.strides, result.dtype);
  }

  void keep(const Ref& result, at::Tensor tensor) { slots_[result.buffer] = std::move(tensor); }

  // So that a kernel may write its result there.
  void drop_if_last_use(int buffer) {
    if (uses_left_[buffer] == 1) slots_[buffer].reset();
  }

  void count_use(int buffer) {
    if (--uses_left_[buffer] == 0) slots_[buffer].reset();
  }

  // These two are for buffers outside the block.
  at::Tensor view(const Ref& ref) const {
    const at::Tensor& base = slots_[ref.buffer];
    bool whole = ref.offset == 0 && base.scalar_type() == ref.dtype && base.sizes() == ref.sizes &&
                 base.strides() == ref.strides;
    return whole ? base : new_view(ref);
  }

  at::Tensor new_view(const Ref& ref) const {
    const at::Tensor& base = slots_[ref.buffer];
    return view_of(base.storage(), ref, base.storage_offset() * base.itemsize() / c10::elementSize(ref.dtype));
  }

  // It does not own the memory, and covers only this buffer, since some operators copy a tensor's whole storage.
  c10::Storage storage_in_block(int buffer) const {
    return {c10::Storage::use_byte_size_t(), static_cast<size_t>(rooms_[buffer].bytes),
            c10::DataPtr(start_of(buffer), c10::kCPU)};
  }

  static at::Tensor view_of(c10::Storage storage, const Ref& ref, int64_t start) {
    auto tensor = at::detail::make_tensor<c10::TensorImpl>(
        std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), c10::scalarTypeToTypeMeta(ref.dtype));
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(ref.sizes, ref.strides, start + ref.offset);
    return tensor;
  }

  bool has_guards() const { return guard_bytes_ > 0; }
  void set_guard(int buffer) const { std::fill_n(start_of(buffer) + rooms_[buffer].bytes, guard_bytes_, kGuard); }

  void check_guard(int buffer) const {
    const char* guard = start_of(buffer) + rooms_[buffer].bytes;
    TORCH_CHECK(std::count(guard, guard + guard_bytes_, kGuard) == guard_bytes_,
                "something has written past the end of buffer %", buffer);
  }

 private:
  static constexpr char kGuard = 0x5a;

  struct Room {
    int64_t offset = -1, bytes = 0;
  };

  const Program& program_;
  const int64_t block_bytes_, guard_bytes_;
  std::vector<Room> rooms_;
  std::vector<int> outside_;
  c10::DataPtr block_;
  std::vector<at::Tensor> slots_;
  std::vector<std::atomic<int>> uses_left_;
  std::vector<c10::Storage> input_storages_;  // A storage's first extra reference may take the GIL; take it once.
};

}  // namespace opweave
