// Counters in memory that the ranks of one machine share. One rank raises each, and the others wait for it.
#pragma once

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <chrono>
#include <climits>

#include "tensors.h"

namespace opweave {

inline int32_t* counter_in(const Tensor& counters, int64_t slot) {
  TORCH_CHECK(counters.is_contiguous() && slot >= 0 && slot < counters.numel(), "no such counter");
  return counters.mutable_data_ptr<int32_t>() + slot;
}

// Whoever sees the value also sees all that this rank wrote before it.
inline void raise_counter(const Tensor& counters, int64_t slot, int64_t value) {
  int32_t* counter = counter_in(counters, slot);
  __atomic_store_n(counter, static_cast<int32_t>(value), __ATOMIC_RELEASE);
  syscall(SYS_futex, counter, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

// False if it has not reached the value by then, or a signal has come. Counters may wrap round.
inline bool await_counter(const Tensor& counters, int64_t slot, int64_t value, double seconds) {
  int32_t* counter = counter_in(counters, slot);
  int32_t seen;
  auto has_reached = [&] {
    seen = __atomic_load_n(counter, __ATOMIC_ACQUIRE);
    return static_cast<int32_t>(static_cast<uint32_t>(seen) - static_cast<uint32_t>(value)) >= 0;
  };
  const auto spin_until = std::chrono::steady_clock::now() + std::chrono::microseconds(300);  // Waking up costs more.
  while (!has_reached() && std::chrono::steady_clock::now() < spin_until) sched_yield();
  if (has_reached()) return true;
  const timespec patience{0, static_cast<long>(std::min(seconds, 0.999) * 1e9)};
  syscall(SYS_futex, counter, FUTEX_WAIT, seen, &patience, nullptr, 0);
  return has_reached();
}

}  // namespace opweave
