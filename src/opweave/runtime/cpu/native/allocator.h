// PyTorch's CPU allocator, with large requests from the executor's threads sent to the arena.
#pragma once

#include <c10/core/CPUAllocator.h>

#include "arena.h"

namespace opweave {

class RecyclingAllocator final : public c10::Allocator {
 public:
  static inline thread_local bool active = false;

  // Never destroyed: tensors may outlive static destructors.
  static RecyclingAllocator& installed() {
    static auto* allocator = new RecyclingAllocator;
    return *allocator;
  }

  c10::DataPtr allocate(size_t bytes) override {
    void* data = active && bytes >= kSmallestRecycled ? arena.allocate(bytes) : nullptr;
    if (!data) return ordinary_->allocate(bytes);
    return {data, data, &release, c10::Device(c10::kCPU)};
  }

  // oneDNN frees by bare pointer, also what it got before we were installed.
  c10::DeleterFnPtr raw_deleter() const override { return &release; }

  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }

  Arena arena;

 private:
  static constexpr size_t kSmallestRecycled = 32 << 10;

  RecyclingAllocator() : ordinary_(c10::GetCPUAllocator()) {
    if (ordinary_->raw_deleter()) c10::SetCPUAllocator(this);
  }

  static void release(void* data) {
    auto& self = installed();
    self.arena.owns(data) ? self.arena.release(data) : self.ordinary_->raw_deleter()(data);
  }

  c10::Allocator* const ordinary_;
};

}  // namespace opweave
