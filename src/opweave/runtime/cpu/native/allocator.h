// PyTorch's CPU allocator, with large requests sent to the arena: those of the executor's threads, or of all.
#pragma once

#include <c10/core/CPUAllocator.h>

#include "arena.h"
#include "idle_pages.h"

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
    if (bytes < kSmallestRecycled) return ordinary_->allocate(bytes);
    size_t fresh_bytes = 0;
    const bool is_eager = !active && bytes <= kLargestEager && idle_pages.serves_eager_code;
    void* data = active || is_eager ? arena.allocate(bytes, &fresh_bytes) : nullptr;
    if (!data) return allocate_ordinarily(bytes);
    if (is_eager) idle_pages.note_use();
    if (fresh_bytes) idle_pages.after_growth(fresh_bytes);
    return {data, data, &release, c10::Device(c10::kCPU)};
  }

  // oneDNN frees by bare pointer, also what it got before we were installed.
  c10::DeleterFnPtr raw_deleter() const override { return &release; }

  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }

  Arena arena;
  IdlePages idle_pages{arena};

 private:
  static constexpr size_t kSmallestRecycled = 32 << 10;
  // The arena only reserves addresses. A request that the system would refuse must still raise torch's error.
  static constexpr size_t kLargestEager = 1 << 30;

  RecyclingAllocator() : ordinary_(c10::GetCPUAllocator()) {
    if (ordinary_->raw_deleter()) c10::SetCPUAllocator(this);
  }

  c10::DataPtr allocate_ordinarily(size_t bytes) {
    c10::DataPtr data;
    try {
      data = ordinary_->allocate(bytes);
    } catch (const c10::Error&) {  // A limit on the process's data also counts the arena's idle addresses.
      arena.trim();
      data = ordinary_->allocate(bytes);
    }
    idle_pages.after_other_allocation(bytes);
    return data;
  }

  static void release(void* data) {
    auto& self = installed();
    self.arena.owns(data) ? self.arena.release(data) : self.ordinary_->raw_deleter()(data);
  }

  c10::Allocator* const ordinary_;
};

}  // namespace opweave
