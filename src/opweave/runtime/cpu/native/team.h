// A persistent thread that leads one lane. OpenMP keeps a team per leading thread, so giving each
// lane its own leader means that no team is ever resized, and its threads inherit the lane's CPUs.
#pragma once

#include <sched.h>

#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace opweave {

// Confines the calling thread to `cpus` for its own lifetime. An empty list changes nothing.
class Pin {
 public:
#ifdef __linux__
  explicit Pin(const std::vector<int>& cpus) {
    if (cpus.empty() || sched_getaffinity(0, sizeof before_, &before_) != 0) return;
    cpu_set_t wanted;
    CPU_ZERO(&wanted);
    for (int cpu : cpus) CPU_SET(cpu, &wanted);
    pinned_ = sched_setaffinity(0, sizeof wanted, &wanted) == 0;
  }
  ~Pin() {
    if (pinned_) sched_setaffinity(0, sizeof before_, &before_);
  }

 private:
  cpu_set_t before_;
  bool pinned_ = false;
#else
  explicit Pin(const std::vector<int>&) {}
#endif
};

class Team {
 public:
  explicit Team(std::vector<int> cpus) : thread_([this, cpus] { serve(cpus); }) {}

  ~Team() {
    {
      std::lock_guard lock(mutex_);
      closing_ = true;
    }
    changed_.notify_all();
    thread_.join();
  }

  // The job must not throw.
  void post(std::function<void()> job) {
    {
      std::lock_guard lock(mutex_);
      job_ = std::move(job);
    }
    changed_.notify_all();
  }

  void wait() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return !job_; });
  }

 private:
  void serve(const std::vector<int>& cpus) {
    Pin pin(cpus);
    std::unique_lock lock(mutex_);
    while (true) {
      changed_.wait(lock, [this] { return job_ || closing_; });
      if (!job_) return;
      lock.unlock();
      job_();
      lock.lock();
      job_ = nullptr;
      changed_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::function<void()> job_;  // Guarded by mutex_; nobody else changes it while it runs.
  bool closing_ = false;       // Guarded by mutex_.
  std::thread thread_;
};

}  // namespace opweave
