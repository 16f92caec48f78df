// A plan as calls over a block of memory. The encoding is written by lowering.py.
#pragma once

#include <deque>
#include <numeric>

#include "call.h"
#include "scheduler.h"

namespace opweave {

class LoweredPlan {
 public:
  LoweredPlan(const Program& program, Reader reader) : buffers(program, reader), scheduler(reader) {
    for (const auto& instruction : program.instructions) calls_.emplace_back(instruction, reader.next(), buffers);
    for (auto count = reader.next(); count > 0; --count) chains_.push_back({reader.list<int>(), reader.next()});
    last_tasks_.resize(calls_.size());
    for (auto count = reader.next(); count > 0; --count) {
      tasks_.push_back({reader.next(), reader.next(), reader.next()});
      last_tasks_.at(tasks_.back().instruction) = tasks_.size() - 1;
    }
  }

  // `resizings` counts how often the program's sizes have changed.
  void run_task(int number, int64_t resizings) {
    const Task& task = tasks_[number];
    if (task.chain < 0) return calls_[task.instruction].run(buffers, resizings);
    Chain& chain = chains_[task.chain];
    if (task.tile != kOpening) return calls_[task.instruction].run_tile(buffers, {task.tile, chain.tiles, chain.rows});
    chain.rows = 0;
    for (int member : chain.members) {
      chain.rows = std::gcd(chain.rows, calls_.at(member).open_tiles(buffers, resizings, chain.tiles));
    }
  }

  bool has_started(int instruction) const { return scheduler.has_started(last_tasks_[instruction]); }
  int64_t instruction_of(int task) const { return task < 0 ? task : tasks_[task].instruction; }

  Buffers buffers;
  Scheduler scheduler;

 private:
  static constexpr int64_t kOpening = -1;

  struct Task {
    int64_t instruction, chain, tile;
  };

  struct Chain {
    std::vector<int> members;
    int64_t tiles;
    int64_t rows = 0;  // Set by its opening, which all its tiles wait for.
  };

  std::deque<Call> calls_;
  std::vector<Chain> chains_;
  std::vector<Task> tasks_;
  std::vector<int> last_tasks_;  // By instruction.
};

}  // namespace opweave
