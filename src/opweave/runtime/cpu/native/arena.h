// Recycles buffers. malloc hands large blocks back to the system, so every step would fault their
// pages in again. The arena keeps them: best fit in one address range, merging free neighbours.
// A block is reused only after its last tensor is gone, so what the user holds is never overwritten.
// Each thread has a shelf with the small blocks that it freed last, so that many lanes do not queue at the lock.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <map>
#include <mutex>
#include <set>
#include <utility>
#include <vector>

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

  // Null if there is no room; the caller then uses the ordinary allocator. `fresh_bytes` of it are not resident yet.
  void* allocate(size_t bytes, size_t* fresh_bytes = nullptr) {
    if (bytes > limit_ - base_) return nullptr;
    bytes = round_up(bytes, 64) + kHeader;
    uintptr_t block = bytes <= kLargestSpare ? spare_for(bytes).exchange(0) : 0;
    if (!block || size_of(block) != bytes) {
      std::lock_guard lock(mutex);
      if (block) merge_free(block, size_of(block));
      if (!(block = take(bytes))) return nullptr;
      const size_t fresh = mark_resident(block, bytes);
      if (fresh_bytes) *fresh_bytes = fresh;
    }
    return reinterpret_cast<void*>(block + kHeader);
  }

  void release(void* data) {
    uintptr_t block = reinterpret_cast<uintptr_t>(data) - kHeader;
    if (size_of(block) <= kLargestSpare && !(block = spare_for(size_of(block)).exchange(block))) return;
    std::lock_guard lock(mutex);
    merge_free(block, size_of(block));
  }

  // Give the pages of free blocks back to the system.
  void trim() {
    std::lock_guard lock(mutex);
    merge_spares();
    for (auto [address, size] : by_address_) {
      uintptr_t first = round_up(address, page_), last = (address + size) / page_ * page_;
      if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_DONTNEED);
    }
    for_each_idle_granule([&](size_t granule) {
      mark_released(granule);
      return true;
    });
    shrink();
  }

  // As `trim`, but only about so many bytes, in whole huge pages.
  void release_idle(size_t bytes) {
    std::lock_guard lock(mutex);
    size_t released = 0;
    for_each_idle_granule([&](size_t granule) {
      madvise(reinterpret_cast<void*>(base_ + granule * kGrowth), kGrowth, MADV_DONTNEED);
      mark_released(granule);
      return (released += kGrowth) < bytes;
    });
  }

  size_t resident_bytes() const { return resident_bytes_.load(std::memory_order_relaxed); }

  size_t idle_bytes() {
    std::lock_guard lock(mutex);
    size_t bytes = 0;
    for_each_idle_granule([&](size_t) {
      bytes += kGrowth;
      return true;
    });
    return bytes;
  }

  std::mutex mutex;  // Public so that it can be held across fork().

 private:
  static constexpr size_t kGrowth = 2 << 20;  // One huge page.
  static constexpr size_t kHeader = 320;      // Has the size, and keeps equal buffers out of the same cache sets.
  // An operator with a larger result takes so long that it seldom meets another at the lock.
  static constexpr size_t kLargestSpare = 512 << 10;
  static constexpr size_t kShelves = 128, kSparesPerShelf = 7;

  struct alignas(64) Shelf {
    std::atomic<uintptr_t> spares[kSparesPerShelf] = {};  // Whoever exchanges one out owns it.
  };

  static size_t& size_of(uintptr_t block) { return reinterpret_cast<size_t*>(block + kHeader)[-1]; }

  std::atomic<uintptr_t>& spare_for(size_t bytes) {
    static std::atomic<size_t> threads{0};
    static thread_local const size_t own = threads++ % kShelves;
    return shelves_[own].spares[(bytes * 0x9E3779B97F4A7C15 >> 32) % kSparesPerShelf];
  }

  // Spares come back before the arena grows, so they add little to the peak.
  uintptr_t take(size_t bytes) {
    auto fit = by_size_.lower_bound({bytes, 0});
    if (fit == by_size_.end()) {
      merge_spares();
      if (by_size_.lower_bound({bytes, 0}) == by_size_.end() && !grow(bytes)) return 0;
      fit = by_size_.lower_bound({bytes, 0});
    }
    auto [size, block] = *fit;
    remove_free(block, size);
    if (size > bytes) add_free(block + bytes, size - bytes);
    size_of(block) = bytes;
    return block;
  }

  size_t mark_resident(uintptr_t block, size_t bytes) {
    const size_t first = (block - base_) / kGrowth, last = (block + bytes - 1 - base_) / kGrowth;
    if (last >= is_resident_.size()) is_resident_.resize(last + 1);
    size_t fresh = 0;
    for (size_t granule = first; granule <= last; ++granule) {
      if (!std::exchange(is_resident_[granule], true)) fresh += kGrowth;
    }
    if (fresh) resident_bytes_ += fresh;
    return fresh;
  }

  void mark_released(size_t granule) {
    is_resident_[granule] = false;
    resident_bytes_ -= kGrowth;
  }

  // Those that are resident and wholly free, from the top down, until `visit` returns false.
  template <typename Visit>
  void for_each_idle_granule(Visit visit) {
    for (auto block = by_address_.rbegin(); block != by_address_.rend(); ++block) {
      auto [address, size] = *block;
      const size_t first = (round_up(address, kGrowth) - base_) / kGrowth;
      for (size_t end = std::min((address + size - base_) / kGrowth, is_resident_.size()); end > first; --end) {
        if (is_resident_[end - 1] && !visit(end - 1)) return;
      }
    }
  }

  void merge_spares() {
    for (auto& shelf : shelves_) {
      for (auto& spare : shelf.spares) {
        if (uintptr_t block = spare ? spare.exchange(0) : 0) merge_free(block, size_of(block));
      }
    }
  }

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
  Shelf shelves_[kShelves];
  std::atomic<size_t> resident_bytes_{0};  // Changed only under mutex.
  // All guarded by mutex.
  uintptr_t end_ = 0;
  std::vector<char> is_resident_;  // By granule of kGrowth bytes: it has been handed out since it was last released.
  std::map<uintptr_t, size_t> by_address_;
  std::set<std::pair<size_t, uintptr_t>> by_size_;
};

}  // namespace opweave
