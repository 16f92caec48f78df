// Drives the scheduler and the arena without PyTorch. test_scheduler.py builds it under ThreadSanitizer.
//
// Standard input: a task's predecessors, for each task, and then the plan as stages.py encodes it.
#include <cstdio>
#include <iostream>
#include <iterator>
#include <stdexcept>

#include "arena.h"
#include "scheduler.h"

using namespace opweave;

struct FakeHost : Host {
  std::vector<std::vector<int>> predecessors;
  std::vector<long*> results;  // Plain memory: only the scheduler's edges order the accesses.
  Arena arena;
  std::atomic<bool> interrupt{false};
  int failing = -1, interrupting = -1, most_threads = 0;

  void run_task(int task) override {
    if (failing >= 0 && (task == failing || task == failing + 3)) throw std::runtime_error("planned");
    if (task == interrupting) interrupt = true;
    if (results[task]) std::abort();
    long depth = 0;
    for (int other : predecessors[task]) depth = std::max(depth, *results[other] + 1);  // Crashes if not yet run.
    if (task % 7 == 0) std::this_thread::sleep_for(std::chrono::microseconds(task % 90));
    arena.release(arena.allocate(1000 * task));
    results[task] = new (arena.allocate(100 * task + 8)) long(depth);
  }

  int processors() override { return 4; }  // Plans for 8 cores are crowded.

  void with_threads(int, const std::function<void()>& body) override { body(); }

  void fork_join(int threads, const std::function<void(int, int)>& body) override {
    const int count = std::min(threads, most_threads);
    std::vector<std::jthread> others;
    for (int index = 1; index < count; ++index) others.emplace_back(body, index, count);
    body(0, count);
  }
};

int main() {
  Reader reader({std::istream_iterator<int64_t>(std::cin), {}});
  FakeHost host;
  host.predecessors.resize(reader.next());
  for (auto& list : host.predecessors) list = reader.list<int>();
  const int count = host.predecessors.size();
  Scheduler scheduler(reader);
  for (int run = 0; run < 24; ++run) {
    host.results.assign(count, nullptr);
    host.interrupt = false;
    host.failing = run % 4 == 1 ? run * 13 % count : -1;
    host.interrupting = run % 4 == 2 ? run * 17 % count : -1;
    host.most_threads = run % 3 ? 64 : 1 + run % 2;  // OpenMP may give fewer threads than asked for.
    Outcome outcome = scheduler.run(host, host.interrupt);
    for (int task = 0; task < host.failing; ++task) {
      if (!host.results[task]) return 2;
    }
    long total = 0, finished = 0;
    for (long* result : host.results) {
      if (!result) continue;
      total += *result;
      ++finished;
      host.arena.release(result);
    }
    if (outcome.failed_task != host.failing || (outcome.interrupted && outcome.committed)) return 1;
    if (!outcome.error && !outcome.interrupted) std::printf("%ld %ld\n", finished, total);
  }
}
