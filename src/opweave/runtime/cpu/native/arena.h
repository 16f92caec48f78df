// Recycles buffers. malloc hands large blocks back to the system, so every step would fault their
// pages in again. The arena keeps them: best fit in one address range, merging free neighbours.
// A block is reused only after its last tensor is gone, so what the user holds is never overwritten.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <map>
#include <mutex>
#include <set>
#include <unordered_map>

namespace opweave {

class Arena {
 public:
  Arena() {
    // Addresses only: memory is committed as the arena grows.
    size_t wanted = 2 * static_cast<size_t>(sysconf(_SC_PHYS_PAGES)) * page_;
    void* range = mmap(nullptr, wanted + kGrowth, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (range == MAP_FAILED) return;
    base_ = end_ = round_up(reinterpret_cast<uintptr_t>(range), kGrowth);
    limit_ = base_ + wanted;
  }

  bool owns(const void* data) const {
    auto address = reinterpret_cast<uintptr_t>(data);
    return address >= base_ && address < limit_;
  }

  // Null if there is no room; the caller then uses the ordinary allocator.
  void* allocate(size_t bytes) {
    if (bytes > limit_ - base_) return nullptr;
    bytes = round_up(bytes, 64) + kStagger;
    std::lock_guard lock(mutex);
    auto fit = by_size_.lower_bound({bytes, 0});
    if (fit == by_size_.end()) {
      if (!grow(bytes)) return nullptr;
      fit = by_size_.lower_bound({bytes, 0});
    }
    auto [size, address] = *fit;
    remove_free(address, size);
    if (size > bytes) add_free(address + bytes, size - bytes);
    in_use_[address] = bytes;
    return reinterpret_cast<void*>(address);
  }

  void release(void* data) {
    std::lock_guard lock(mutex);
    auto block = in_use_.extract(reinterpret_cast<uintptr_t>(data));
    merge_free(block.key(), block.mapped());
  }

  // Give the pages of free blocks back to the system.
  void trim() {
    std::lock_guard lock(mutex);
    for (auto [address, size] : by_address_) {
      uintptr_t first = round_up(address, page_), last = (address + size) / page_ * page_;
      if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_DONTNEED);
    }
    shrink();
  }

  std::mutex mutex;  // Public so that it can be held across fork().

 private:
  static constexpr size_t kGrowth = 2 << 20;  // One huge page.
  static constexpr size_t kStagger = 320;     // Keeps equal-sized buffers out of the same cache sets.

  static uintptr_t round_up(uintptr_t value, size_t unit) { return (value + unit - 1) / unit * unit; }

  bool grow(size_t bytes) {
    if (!by_address_.empty()) {
      auto [address, size] = *by_address_.rbegin();
      if (address + size == end_) bytes -= size;
    }
    bytes = round_up(bytes, kGrowth);
    void* start = reinterpret_cast<void*>(end_);
    if (bytes > limit_ - end_ || mprotect(start, bytes, PROT_READ | PROT_WRITE) != 0) return false;
#ifdef MADV_HUGEPAGE
    madvise(start, bytes, MADV_HUGEPAGE);
#endif
    merge_free(end_, bytes);
    end_ += bytes;
    return true;
  }

  // A limit on a process's data counts writable addresses, even those without pages.
  void shrink() {
    if (by_address_.empty()) return;
    auto [address, size] = *by_address_.rbegin();
    const uintptr_t new_end = round_up(address, kGrowth);
    if (address + size != end_ || mprotect(reinterpret_cast<void*>(new_end), end_ - new_end, PROT_NONE) != 0) return;
    remove_free(address, size);
    if (new_end > address) add_free(address, new_end - address);
    end_ = new_end;
  }

  void merge_free(uintptr_t address, size_t size) {
    if (auto next = by_address_.find(address + size); next != by_address_.end()) {
      size += next->second;
      remove_free(next->first, next->second);
    }
    if (auto previous = by_address_.lower_bound(address); previous != by_address_.begin()) {
      auto [start, length] = *--previous;
      if (start + length == address) {
        remove_free(start, length);
        address = start;
        size += length;
      }
    }
    add_free(address, size);
  }

  void add_free(uintptr_t address, size_t size) {
    by_address_[address] = size;
    by_size_.insert({size, address});
  }

  void remove_free(uintptr_t address, size_t size) {
    by_address_.erase(address);
    by_size_.erase({size, address});
  }

  const size_t page_ = sysconf(_SC_PAGESIZE);
  uintptr_t base_ = 0, limit_ = 0;  // Constant after construction.
  // All guarded by mutex.
  uintptr_t end_ = 0;
  std::map<uintptr_t, size_t> by_address_;
  std::set<std::pair<size_t, uintptr_t>> by_size_;
  std::unordered_map<uintptr_t, size_t> in_use_;
};

}  // namespace opweave
