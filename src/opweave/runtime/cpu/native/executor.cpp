// The executor's entry points, registered as operators so that Python calls them without the GIL.
#include <ATen/Parallel.h>
#include <c10/core/GradMode.h>
#include <pthread.h>
#include <torch/library.h>

#include <chrono>
#include <csignal>

#include "allocator.h"
#include "binding.h"
#include "draws.h"
#include "fakes.h"
#include "indexed_writes.h"
#include "kernels/operators.h"  // Built with the rest, since reading PyTorch's headers takes most of the time.
#include "kernels/operators/lists.h"
#include "kernels/parallel.h"
#include "lowered_plan.h"

extern "C" __attribute__((weak)) int MKL_Set_Num_Threads_Local(int);

namespace opweave {
namespace {

struct BoundPlan {
  std::shared_ptr<const Program> program;
  std::unique_ptr<LoweredPlan> lowered;
  Binding binding;
  Outcome outcome;            // Of the latest run.
  std::vector<double> times;  // Of the latest run that finished.
};

struct Registry {
  std::recursive_mutex mutex;  // Guards the rest, and serialises runs: each one assumes it has the cores.
  int64_t next_handle = 0;
  bool running = false;
  std::unordered_map<int64_t, std::shared_ptr<Program>> programs;
  std::unordered_map<int64_t, std::unique_ptr<BoundPlan>> plans;
};

// Never destroyed, because a forked child must not join threads that it does not have.
Registry*& registry() {
  static auto* instance = [] {
    pthread_atfork([] { RecyclingAllocator::installed().idle_pages.before_fork(); },
                   [] { RecyclingAllocator::installed().idle_pages.after_fork_in_parent(); },
                   [] {
                     RecyclingAllocator::installed().idle_pages.after_fork_in_child();
                     Scheduler::forget_teams();
                     auto* fresh = new Registry;
                     fresh->next_handle = registry()->next_handle;
                     registry() = fresh;
                   });
    RecyclingAllocator::installed();
    return new Registry;
  }();
  return instance;
}

class TorchHost final : public Host {
 public:
  static inline thread_local bool is_in_lane = false;

  explicit TorchHost(const BoundPlan& plan) : plan_(*plan.lowered), resizings_(plan.program->resizings) {}

  void run_task(int task) override { plan_.run_task(task, resizings_); }

  int processors() override { return omp_get_num_procs(); }

  // torch.set_num_threads is process-wide and clears oneDNN's cache; these settings are per thread.
  void with_threads(int threads, const std::function<void()>& body) override {
    at::internal::lazy_init_num_threads();
    const int omp_before = omp_get_max_threads();
    omp_set_num_threads(threads);
    const int mkl_before = MKL_Set_Num_Threads_Local ? MKL_Set_Num_Threads_Local(threads) : 0;
    const bool recycling_before = std::exchange(RecyclingAllocator::active, true);
    const bool was_in_lane = std::exchange(is_in_lane, true);
    Draws* const draws_before = std::exchange(Draws::current(), draws_);
    {
      c10::AutoGradMode grad_mode(true);  // Otherwise the LSTM kernel returns no workspace.
      c10::impl::ExcludeDispatchKeyGuard below_autograd(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                                        c10::autocast_dispatch_keyset);
      body();
    }
    Draws::current() = draws_before;
    is_in_lane = was_in_lane;
    RecyclingAllocator::active = recycling_before;
    if (MKL_Set_Num_Threads_Local) MKL_Set_Num_Threads_Local(mkl_before);
    omp_set_num_threads(omp_before);
  }

  // Always the full team: OpenMP ends the threads that a smaller one leaves out.
  void fork_join(int threads, const std::function<void(int, int)>& body) override {
    using Body = std::function<void(int, int)>;
    GOMP_parallel([](void* data) { (*static_cast<Body*>(data))(omp_get_thread_num(), omp_get_num_threads()); },
                  const_cast<Body*>(&body), threads, 0);
  }

 private:
  LoweredPlan& plan_;
  const int64_t resizings_;
  Draws* const draws_ = Draws::current();  // The caller's.
};

// Python handles signals only between its own instructions, so watch for Ctrl-C here and pass it on.
class InterruptWatch {
 public:
  static inline std::atomic<bool> seen{false};

  explicit InterruptWatch(bool enabled) : enabled_(enabled) {
    seen = false;
    if (!enabled_) return;
    struct sigaction action = {};
    action.sa_handler = [](int number) {
      seen = true;
      before_.sa_handler(number);
    };
    action.sa_flags = SA_ONSTACK;
    sigaction(SIGINT, nullptr, &before_);
    enabled_ = !(before_.sa_flags & SA_SIGINFO) && before_.sa_handler != SIG_DFL && before_.sa_handler != SIG_IGN;
    if (enabled_) sigaction(SIGINT, &action, nullptr);
  }

  ~InterruptWatch() {
    if (enabled_) sigaction(SIGINT, &before_, nullptr);
  }

 private:
  static inline struct sigaction before_;
  bool enabled_;
};

Reader reader_of(const at::Tensor& words) {
  const auto* first = words.const_data_ptr<int64_t>();
  return Reader({first, first + words.numel()});
}

int64_t load_program(const at::Tensor& words, std::vector<std::string> strings, std::vector<at::Tensor> constants) {
  auto program = std::make_shared<Program>(reader_of(words), strings, constants);
  std::lock_guard lock(registry()->mutex);
  registry()->programs[registry()->next_handle] = std::move(program);
  return registry()->next_handle++;
}

int64_t load_plan(int64_t program, const at::Tensor& words) {
  std::lock_guard lock(registry()->mutex);
  auto plan = std::make_unique<BoundPlan>();
  plan->program = registry()->programs.at(program);
  plan->lowered = std::make_unique<LoweredPlan>(*plan->program, reader_of(words));
  registry()->plans[registry()->next_handle] = std::move(plan);
  return registry()->next_handle++;
}

// For a plan whose buffers have outgrown their rooms.
void lower_again(int64_t handle, const at::Tensor& words) {
  std::lock_guard lock(registry()->mutex);
  BoundPlan& plan = *registry()->plans.at(handle);
  plan.lowered = std::make_unique<LoweredPlan>(*plan.program, reader_of(words));
}

void resize(int64_t program, std::vector<int64_t> sizes) {
  std::lock_guard lock(registry()->mutex);
  registry()->programs.at(program)->resize(sizes);
}

void unload(int64_t handle) {
  std::lock_guard lock(registry()->mutex);
  registry()->programs.erase(handle);
  registry()->plans.erase(handle);
}

enum Status : int64_t { kDone, kRefused, kInterrupted };

using Ran = std::tuple<int64_t, std::vector<at::Tensor>>;

// A run that stopped early has left some of them unchanged.
void bump_versions(const BoundPlan& plan, const std::vector<at::Tensor>& inputs) {
  for (size_t i = 0; i < inputs.size(); ++i) {
    const int writer = plan.program->versioned_from[i];
    if (writer < 0 || inputs[i].is_inference() || !plan.lowered->has_started(writer)) continue;
    inputs[i].unsafeGetTensorImpl()->bump_version();
  }
}

struct Recycling {
  bool before = std::exchange(RecyclingAllocator::active, true);
  ~Recycling() { RecyclingAllocator::active = before; }
};

// It comes from the arena for each run, so programs share it, and it is released with the other idle pages.
c10::DataPtr new_block(int64_t bytes) {
  const Recycling recycling;
  return RecyclingAllocator::installed().allocate(bytes);
}

Ran run_plan(int64_t handle, std::vector<at::Tensor>& inputs, c10::IntArrayRef donated, bool interruptible,
             bool is_bound) {
  Registry& known = *registry();
  std::lock_guard lock(known.mutex);
  auto found = known.plans.find(handle);
  if (known.running || found == known.plans.end()) return {kRefused, {}};
  BoundPlan& plan = *found->second;
  const auto began = std::chrono::steady_clock::now();
  if ((is_bound && !plan.binding.complete(inputs)) || !plan.program->accepts(inputs)) return {kRefused, {}};
  if (is_bound) plan.binding.drop_gradients(inputs);
  Buffers& buffers = plan.lowered->buffers;
  Scheduler& scheduler = plan.lowered->scheduler;
  const std::unique_ptr<Buffers, decltype([](Buffers* own) { own->end(); })> in_use(&buffers);
  buffers.begin(inputs, donated, new_block(buffers.block_bytes()));
  TorchHost host(plan);
  {
    InterruptWatch watch(interruptible);
    IdlePages& idle_pages = RecyclingAllocator::installed().idle_pages;
    const size_t private_depth = Draws::current()->depth();
    known.running = true;
    idle_pages.note_run(true);
    plan.outcome = scheduler.run(host, InterruptWatch::seen);
    idle_pages.note_run(false);
    known.running = false;
    if (plan.outcome.error || plan.outcome.interrupted) Draws::current()->end_private_down_to(private_depth);
  }
  bump_versions(plan, inputs);
  if (plan.outcome.error) std::rethrow_exception(std::exchange(plan.outcome.error, nullptr));
  if (plan.outcome.interrupted) return {kInterrupted, {}};
  scheduler.write_times(plan.times);
  std::vector<at::Tensor> outputs;
  outputs.reserve(plan.program->outputs.size());
  for (const Ref& ref : plan.program->outputs) outputs.push_back(buffers.new_view(ref));
  if (is_bound) {
    plan.binding.deliver_gradients(inputs, outputs);
    plan.binding.note_run(std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count());
  }
  return {kDone, std::move(outputs)};
}

Ran run(int64_t handle, std::vector<at::Tensor> inputs, std::vector<int64_t> donated, bool interruptible) {
  return run_plan(handle, inputs, donated, interruptible, false);
}

void bind(int64_t handle, std::vector<at::Tensor> state, int64_t first_gradient, std::vector<int64_t> leaves) {
  std::lock_guard lock(registry()->mutex);
  registry()->plans.at(handle)->binding = Binding(state, first_gradient, leaves);
}

Ran run_bound(int64_t handle, std::vector<at::Tensor> inputs, bool interruptible) {
  return run_plan(handle, inputs, {}, interruptible, true);
}

std::vector<double> take_runs_s(int64_t handle) {
  std::lock_guard lock(registry()->mutex);
  return registry()->plans.at(handle)->binding.take_runs_s();
}

std::tuple<int64_t, bool> failure(int64_t handle) {
  std::lock_guard lock(registry()->mutex);
  const BoundPlan& plan = *registry()->plans.at(handle);
  return {plan.lowered->instruction_of(plan.outcome.failed_task), plan.outcome.committed};
}

at::Tensor times(int64_t handle) {
  std::lock_guard lock(registry()->mutex);
  const auto& times = registry()->plans.at(handle)->times;
  at::Tensor table = at::detail::empty_cpu({static_cast<int64_t>(times.size() / 3), 3}, at::kDouble);
  std::copy(times.begin(), times.end(), table.mutable_data_ptr<double>());
  return table;
}

// For buffers that Python fills on every step; fresh pages would fault each time.
at::Tensor recycled_bytes(int64_t count) {
  registry();  // It prepares the arena for a fork.
  const Recycling recycling;
  return at::detail::empty_cpu({count}, at::kByte);
}

// For this thread's allocations. Returns the earlier setting.
bool set_recycling(bool is_on) {
  registry();  // It prepares the arena for a fork.
  return std::exchange(RecyclingAllocator::active, is_on);
}

std::vector<std::string> placing_kernel_names() {
  std::vector<std::string> names;
  for (const auto& [name, _] : placing_kernels()) names.push_back(name);
  return names;
}

void trim() { RecyclingAllocator::installed().arena.trim(); }

void recycle_everywhere(bool is_on) {
  registry();
  RecyclingAllocator::installed().idle_pages.serves_eager_code = is_on;
  if (!is_on) trim();
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(opweave, library) {
  library.def("load_program", load_program);
  library.def("load_plan", load_plan);
  library.def("lower_again", lower_again);
  library.def("placing_kernels", placing_kernel_names);
  library.def("resize", resize);
  library.def("unload", unload);
  library.def("run", run);
  library.def("bind", bind);
  library.def("run_bound", run_bound);
  library.def("take_runs_s", take_runs_s);
  library.def("failure", failure);
  library.def("times", times);
  library.def("recycled_bytes", recycled_bytes);
  library.def("set_recycling", set_recycling);
  library.def("recycle_everywhere", recycle_everywhere);
  library.def("trim", trim);
  library.def("order_indexed_writes", order_indexed_writes);
  library.def("update_all", update_all);
  library.def("total_norm", total_norm);
  library.def("laid_out_like", laid_out_like);
  library.def("is_in_lane", [] { return TorchHost::is_in_lane; });
}

}  // namespace opweave
