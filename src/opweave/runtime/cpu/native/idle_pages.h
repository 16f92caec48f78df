// Gives the arena's idle pages back to the system when other work needs the memory, as validation between steps does.
//
// The rule: the process's resident memory may pass the most that it has ever had in use by a sixteenth, and idle pages
// beyond that go. So a loop in which they do no harm never faults them in again. The rule is applied whenever the arena
// or PyTorch's own allocator has handed out a few MiB. A thread applies it too, for memory that neither sees, such as
// NumPy's.
#pragma once

#include <fcntl.h>
#include <pthread.h>

#include <chrono>
#include <csignal>
#include <cstdio>
#include <thread>

#include "arena.h"

extern "C" __attribute__((weak)) int malloc_trim(size_t);

namespace opweave {

class IdlePages {
 public:
  explicit IdlePages(Arena& arena) : arena_(arena) {}

  // The arena has handed out pages that nothing has touched yet.
  void after_growth(size_t bytes) {
    if (!is_worth_watching()) return;
    std::lock_guard lock(mutex_);
    // What malloc keeps of earlier eager work must not count as in use.
    if (untrimmed_bytes_ > kLeastWatched && malloc_trim && in_use_bytes() + bytes > most_in_use_bytes_) {
      untrimmed_bytes_ = 0;
      malloc_trim(0);
    }
    // A dry run is not repeated, so it gains nothing by slack.
    apply_rule(bytes, 0, /*has_slack=*/is_running_ || serves_eager_code);
    start_watching();
  }

  // PyTorch's own allocator has handed out memory, which may not be resident yet.
  void after_other_allocation(size_t bytes) {
    untrimmed_bytes_ += bytes;
    if (!is_worth_watching() || (unchecked_bytes_ += bytes) < kCheckEvery) return;
    std::lock_guard lock(mutex_);
    unchecked_bytes_ = 0;
    apply_rule(0, bytes);
  }

  void note_run(bool is_running) {
    is_running_.store(is_running, std::memory_order_relaxed);
    if (is_running) note_use();
  }

  void note_use() { has_run_.store(true, std::memory_order_relaxed); }

  void before_fork() {
    mutex_.lock();
    arena_.mutex.lock();
  }

  void after_fork_in_parent() {
    arena_.mutex.unlock();
    mutex_.unlock();
  }

  // The parent writes to its idle pages again, which would leave each child with a copy of its own.
  void after_fork_in_child() {
    is_watching_ = is_running_ = serves_eager_code = false;
    after_fork_in_parent();
    arena_.trim();
  }

  std::atomic<bool> serves_eager_code{false};  // Of every thread.

 private:
  static constexpr size_t kLeastWatched = 16 << 20, kCheckEvery = 4 << 20, kSlackDivisor = 16;
  static constexpr std::chrono::milliseconds kLookEvery{5};
  // After a pause of a second and of twenty times the longest run, all idle pages go: faulting them in costs little.
  static constexpr int kLeastPatience = 200, kPatiencePerLookAtARun = 20;

  bool is_worth_watching() const { return arena_.resident_bytes() > kLeastWatched; }

  size_t in_use_bytes() {
    const size_t resident = resident_bytes();
    return resident - std::min(resident, arena_.idle_bytes());
  }

  // Memory that is only `promised` may never be touched, so it does not count in later decisions.
  void apply_rule(size_t certain_bytes, size_t promised_bytes = 0, bool has_slack = true) {
    const size_t resident = resident_bytes() + certain_bytes;
    if (resident + promised_bytes <= most_in_use_bytes_) return;
    const size_t in_use = resident - std::min(resident, arena_.idle_bytes());
    most_in_use_bytes_ = std::max(most_in_use_bytes_, in_use);
    size_t allowed = std::max(most_in_use_bytes_, in_use + promised_bytes);
    if (has_slack) allowed += allowed / kSlackDivisor;
    if (resident + promised_bytes > allowed) arena_.release_idle(resident + promised_bytes - allowed);
  }

  void start_watching() {
    if (is_watching_) return;
    sigset_t all, before;  // Signals are for the threads that run Python.
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    try {
      std::thread([this] { watch(); }).detach();
      is_watching_ = true;
    } catch (const std::system_error&) {  // The other two occasions remain.
    }
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
  }

  void watch() {
    int64_t patience = kLeastPatience, looks_at_run = 0, looks_at_pause = 0;
    while (true) {
      std::this_thread::sleep_for(kLookEvery);
      if (has_run_.exchange(false)) looks_at_run = looks_at_pause = 0;
      if (is_running_) {
        patience = std::max(patience, ++looks_at_run * kPatiencePerLookAtARun);
        continue;
      }
      std::lock_guard lock(mutex_);
      const bool has_waited = ++looks_at_pause > patience;
      has_waited ? arena_.trim() : apply_rule(0);
      if (has_waited || !is_worth_watching()) {
        is_watching_ = false;
        return;
      }
    }
  }

  // Of the process. Where the system does not say, the arena's own.
  size_t resident_bytes() const {
    char text[64] = {};
    size_t pages = 0;
    const int file = open("/proc/self/statm", O_RDONLY | O_CLOEXEC);
    if (file < 0) return arena_.resident_bytes();
    const bool is_read = read(file, text, sizeof text - 1) > 0 && std::sscanf(text, "%*s %zu", &pages) == 1;
    close(file);
    return is_read ? pages * sysconf(_SC_PAGESIZE) : arena_.resident_bytes();
  }

  Arena& arena_;
  std::atomic<size_t> unchecked_bytes_{0}, untrimmed_bytes_{0};  // Both count what malloc has handed out.
  std::atomic<bool> is_running_{false}, has_run_{false};
  std::mutex mutex_;  // Guards the rest. It is taken before the arena's.
  size_t most_in_use_bytes_ = 0;
  bool is_watching_ = false;
};

}  // namespace opweave
