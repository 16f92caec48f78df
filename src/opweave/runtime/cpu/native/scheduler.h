// Runs a plan's tasks on its lanes. Knows nothing of PyTorch, so it can be tested under ThreadSanitizer.
//
// A plan is a series of stages with a barrier after each. A stage is either tasks that use every core,
// run by the caller, or lanes side by side. One-core lanes are served by the caller's own OpenMP team,
// which would otherwise spin idly on those very cores; each wider lane has a Team.
//
// A run of small tasks on one lane is claimed, and waited for, as one: its first task stands for it in queues and
// edges.
//
// Tasks are numbered in eager's order. When one fails, those before it still run and those after it are passed
// over, so the error and the work that is done are the same under every plan.
#pragma once

#include <atomic>
#include <chrono>
#include <exception>
#include <map>
#include <memory>
#include <optional>

#include "reader.h"
#include "team.h"

namespace opweave {

using Clock = std::chrono::steady_clock;

// What the scheduler needs from the program and the threading library.
struct Host {
  virtual ~Host() = default;
  virtual void run_task(int task) = 0;
  virtual int processors() = 0;  // That this process may use.
  // Call `body` with this thread prepared to run tasks on `threads` threads, then restore the thread.
  virtual void with_threads(int threads, const std::function<void()>& body) = 0;
  // Call `body(index, count)` on up to `threads` threads, the caller among them, and wait for all.
  virtual void fork_join(int threads, const std::function<void(int, int)>& body) = 0;
};

struct Outcome {
  bool interrupted = false;  // Stopped before any update.
  bool committed = false;    // An update began.
  int failed_task = -1;
  std::exception_ptr error;
};

class Scheduler {
 public:
  explicit Scheduler(Reader& reader) : cores_(reader.next()), tasks_(reader.next()), lanes_(reader.next()) {
    for (auto& lane : lanes_) {
      lane.kind = static_cast<LaneKind>(reader.next());
      lane.cores = reader.list<int>();
      lane.cpus = reader.list<int>();
      if (lane.kind == kTeam) lane.team = shared_team(lane);
    }
    for (auto& task : tasks_) {
      task.commits = reader.next();
      task.next = reader.next();
      task.successors = reader.list<int>();
      for (int successor : task.successors) ++tasks_.at(successor).predecessors;
    }
    stages_ = std::vector<Stage>(reader.next());
    for (auto& stage : stages_) {
      stage = Stage(reader.next());
      for (auto& queue : stage) {
        queue.lane = &lanes_.at(reader.next());
        queue.tasks = reader.list<int>();
        for (int task : queue.tasks) tasks_.at(task).lane = queue.lane;
      }
    }
  }

  // One run at a time. `interrupt` may be set by a signal handler.
  Outcome run(Host& host, const std::atomic<bool>& interrupt) {
    host_ = &host;
    if (!is_crowded_) is_crowded_ = cores_ > host.processors();
    interrupt_ = &interrupt;
    outcome_ = {};
    progress_ = kNoUpdateYet;
    stopped_ = false;
    first_failed_ = tasks_.size();
    for (auto& task : tasks_) task.pending.store(task.predecessors, std::memory_order_relaxed);
    began_ = Clock::now();
    host.with_threads(cores_, [&] {
      for (auto& stage : stages_) {
        if (stopped_) break;
        if (stage[0].lane->kind != kWhole) {
          run_side_by_side(stage);
          continue;
        }
        auto now = Clock::now();
        for (int task : stage[0].tasks) {
          if (!execute(task, *stage[0].lane, now)) break;
        }
      }
    });
    outcome_.interrupted = progress_ == kInterrupted;
    outcome_.committed = progress_ == kCommitted;
    return std::move(outcome_);
  }

  // Three numbers per task of the latest run: start and end in seconds, and the lane that ran it.
  void write_times(std::vector<double>& times) const {
    times.resize(3 * tasks_.size());
    double* out = times.data();
    for (auto& task : tasks_) {
      *out++ = std::chrono::duration<double>(task.start - began_).count();
      *out++ = std::chrono::duration<double>(task.end - began_).count();
      *out++ = task.ran_on;
    }
  }

  // In the latest run, whether or not it finished.
  bool has_started(int task) const { return tasks_[task].start >= began_; }

  // A forked child has none of the threads.
  static void forget_teams() { teams() = new TeamsByLane; }

 private:
  enum LaneKind { kWhole, kSingle, kTeam };
  enum Progress { kNoUpdateYet, kCommitted, kInterrupted };

  struct alignas(64) Lane {
    LaneKind kind;
    std::vector<int> cores, cpus;
    std::shared_ptr<Team> team;
    std::mutex mutex;  // Held from announcing `asleep` until the wait, so that no wake-up is lost.
    std::condition_variable woken;
    std::atomic<bool> asleep{false};
  };

  struct alignas(64) Task {
    std::atomic<int> pending{0};  // Unfinished predecessors within the stage.
    int predecessors = 0, ran_on = 0;
    int next = -1;  // In its run.
    bool commits = false;
    Lane* lane = nullptr;
    std::vector<int> successors;
    Clock::time_point start, end;
  };

  struct alignas(64) Queue {
    Lane* lane = nullptr;
    std::vector<int> tasks;
    std::atomic<size_t> head{0};        // The first unclaimed task.
    std::atomic<bool> attended{false};  // Its own thread is looking for work right now.
  };

  using Stage = std::vector<Queue>;
  using TeamsByLane = std::map<std::pair<std::vector<int>, std::vector<int>>, std::weak_ptr<Team>>;

  static constexpr size_t kNeighbours = 4;  // How many other lanes an idle one watches.

  static TeamsByLane*& teams() {
    static auto* by_lane = new TeamsByLane;  // Guarded by the lock that serialises runs.
    return by_lane;
  }

  static std::shared_ptr<Team> shared_team(const Lane& lane) {
    auto& known = (*teams())[{lane.cores, lane.cpus}];
    auto team = known.lock();
    if (!team) known = team = std::make_shared<Team>(lane.cpus);
    return team;
  }

  void run_side_by_side(Stage& stage) {
    size_t singles = 0;  // They come first in the stage, by core.
    for (auto& queue : stage) {
      queue.head = 0;
      queue.attended = false;
      singles += queue.lane->kind == kSingle;
    }
    const bool has_teams = singles < stage.size();
    for (size_t own = singles; own < stage.size(); ++own) {
      Lane& lane = *stage[own].lane;
      lane.team->post([&, own] { host_->with_threads(lane.cores.size(), [&] { serve(stage, own, 0, 0); }); });
    }
    if (singles) {
      host_->fork_join(cores_, [&](size_t index, size_t count) {
        if (index >= singles) return;
        // Beside teams, an idle lane's core may be in use, so it takes no other work and stays in its place.
        size_t watched = has_teams || *is_crowded_ ? 0 : std::min(kNeighbours, singles - 1);
        if (count < singles) watched = singles - 1;  // OpenMP gave fewer threads than there are lanes.
        Pin pin(has_teams ? stage[index].lane->cpus : std::vector<int>{});
        host_->with_threads(1, [&] { serve(stage, index, watched, singles); });
      });
    }
    for (size_t own = singles; own < stage.size(); ++own) stage[own].lane->team->wait();
  }

  // Follow the lane's queue. When it is blocked, take the ready head of a neighbour whose own thread is
  // busy: real times differ from planned ones, and this keeps the core at work.
  void serve(Stage& stage, size_t own, size_t watched, size_t singles) {
    Queue& mine = stage[own];
    mine.attended = true;
    auto idle_since = Clock::now();
    while (!stopped_) {
      bool work_left = false;
      int task = claim(mine, work_left, true);
      for (size_t step = 1; task < 0 && step <= watched; ++step) {
        Queue& other = stage[(own + step) % singles];
        task = claim(other, work_left, !other.attended);
      }
      if (task >= 0) {
        mine.attended.store(false, std::memory_order_relaxed);
        idle_since = Clock::now();
        for (int own = task; own >= 0; own = tasks_[own].next) {
          if (!execute(own, *mine.lane, idle_since)) return;
        }
        mine.attended.store(true, std::memory_order_relaxed);
        for (int successor : tasks_[task].successors) {
          if (--tasks_[successor].pending == 0) wake(*tasks_[successor].lane);
        }
      } else if (work_left) {
        idle(mine, Clock::now() - idle_since, watched > 0);
      } else {
        break;
      }
    }
    mine.attended = false;
  }

  int claim(Queue& queue, bool& work_left, bool allowed) {
    size_t head = queue.head;
    if (head == queue.tasks.size()) return -1;
    work_left = true;
    int task = queue.tasks[head];
    return allowed && tasks_[task].pending == 0 && queue.head.compare_exchange_strong(head, head + 1) ? task : -1;
  }

  // A lane that owns its core for the whole stage can afford to stay awake for longer.
  void idle(Queue& queue, Clock::duration waited, bool watching) {
    using namespace std::chrono_literals;
    if (waited < 10us && !*is_crowded_) return;
    if (waited < (watching ? 3000us : 30us)) return std::this_thread::yield();
    Lane& lane = *queue.lane;
    std::unique_lock lock(lane.mutex);
    lane.asleep = true;
    size_t head = queue.head;
    if (!stopped_ && (head == queue.tasks.size() || tasks_[queue.tasks[head]].pending != 0)) {
      // Nobody announces a neighbour's work, or that this lane's last task was taken: look again soon.
      lane.woken.wait_until(lock, std::chrono::system_clock::now() + (watching ? 200us : 20000us));
    }
    lane.asleep = false;
  }

  static void wake(Lane& lane) {
    if (!lane.asleep) return;
    std::lock_guard lock(lane.mutex);
    lane.woken.notify_one();
  }

  // Reading the clock costs as much as a small task, so `now` passes from one task's end to the next one's start.
  bool execute(int number, const Lane& lane, Clock::time_point& now) {
    if (number > first_failed_.load(std::memory_order_relaxed)) return true;
    Task& task = tasks_[number];
    // Whichever comes first wins: after an update has begun, an interrupt waits for the whole step.
    if (*interrupt_ || task.commits) {
      Progress expected = kNoUpdateYet;
      progress_.compare_exchange_strong(expected, *interrupt_ ? kInterrupted : kCommitted);
      if (progress_ == kInterrupted) return stop();
    }
    task.ran_on = &lane - lanes_.data();
    task.start = now;
    try {
      host_->run_task(number);
    } catch (...) {
      std::lock_guard lock(outcome_mutex_);
      if (number < first_failed_) {
        outcome_.error = std::current_exception();
        first_failed_ = outcome_.failed_task = number;
      }
    }
    task.end = now = Clock::now();
    return true;
  }

  bool stop() {
    stopped_ = true;
    for (auto& lane : lanes_) wake(lane);
    return false;
  }

  const int cores_;
  std::vector<Task> tasks_;
  std::vector<Lane> lanes_;
  std::vector<Stage> stages_;

  // Set before a run's threads start.
  Host* host_ = nullptr;
  const std::atomic<bool>* interrupt_ = nullptr;
  Clock::time_point began_;
  std::optional<bool> is_crowded_;  // More cores than processors: a lane that looks for work then holds up another.

  std::atomic<Progress> progress_{kNoUpdateYet};
  std::atomic<bool> stopped_{false};
  std::atomic<int> first_failed_{0};  // Past the last task if none has. Lowered under outcome_mutex_.
  std::mutex outcome_mutex_;
  Outcome outcome_;  // Guarded by outcome_mutex_ while lanes run.
};

}  // namespace opweave
