// Lets a thread repeat its own random draws, or draw on the side, without ever rewinding PyTorch's global generator,
// which other threads draw from too.
//
// A thread's draws form a chain. While someone holds a mark on the chain, each draw notes the state that it began
// with, under the generator's lock. A private stretch starts at a mark, and gives each draw a generator of its own in
// the noted state. Past the end of the chain it goes on from the last state.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

namespace opweave {

struct Draw {
  explicit Draw(std::optional<at::Generator> start = {}) : start(std::move(start)) {}

  // Recursion would overflow the stack on a long chain.
  ~Draw() {
    while (next && next.use_count() == 1) next = std::move(next->next);
  }

  std::optional<at::Generator> start;  // Empty until it is made.
  std::shared_ptr<Draw> next;
};

// One thread uses it at a time: a run's lanes borrow their caller's, and the plan orders the operators that draw.
class Draws {
 public:
  static Draws*& current() {
    static thread_local Draws own;
    static thread_local Draws* used = &own;
    return used;
  }

  // The generator's state, in a tensor that also keeps the chain from here on.
  at::Tensor mark() {
    auto* mark = new Mark{state_of(upcoming_->start.value_or(global())), upcoming_};
    at::DataPtr data(mark->state.data_ptr(), mark, &drop_mark, c10::kCPU);
    c10::Storage storage(c10::Storage::use_byte_size_t(), mark->state.nbytes(), std::move(data));
    auto tensor = at::detail::make_tensor<c10::TensorImpl>(
        std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), mark->state.dtype());
    tensor.unsafeGetTensorImpl()->set_sizes_contiguous(mark->state.sizes());
    return tensor;
  }

  // Outside a private stretch this is the user's own checkpoint, which sets the global generator as it does in eager.
  void set_state(const at::Tensor& state) {
    if (depth()) {
      upcoming_ = draw_at(state);
      return;
    }
    auto generator = global();
    std::lock_guard lock(generator.mutex());
    generator.set_state(state);
  }

  void begin_private(const at::Tensor& state) {
    auto first = draw_at(state);
    suspended_.push_back(std::exchange(upcoming_, std::move(first)));
  }

  size_t depth() const { return suspended_.size(); }

  void end_private_down_to(size_t wanted) {
    for (; depth() > wanted; suspended_.pop_back()) upcoming_ = std::move(suspended_.back());
  }

  // A mark that lives on would otherwise keep every later draw.
  void cut_chain() {
    if (!depth()) upcoming_ = std::make_shared<Draw>();
  }

  bool needs_attention() const { return depth() || upcoming_.use_count() > 1; }

  // Calls `body` with the generator that the draw is to use.
  template <typename Body>
  void draw(Body body) {
    if (in_use_) return body(*in_use_);  // An operator has called another without passing its generator on.
    if (depth()) {
      at::Generator generator = copy_of(upcoming_->start.value_or(global()));
      draw_from(generator, body);
      const bool is_noted = upcoming_->next && upcoming_->next->start;
      upcoming_ = is_noted ? upcoming_->next : std::make_shared<Draw>(generator);
      return;
    }
    auto shared = global();
    std::lock_guard lock(shared.mutex());
    at::Generator start = shared.clone(), generator = shared.clone();
    draw_from(generator, body);
    shared.set_state(generator.get_state());
    upcoming_->start = std::move(start);
    upcoming_ = upcoming_->next = std::make_shared<Draw>();
  }

  static at::Generator global() { return at::detail::getDefaultCPUGenerator(); }

 private:
  struct Mark {
    at::Tensor state;
    std::shared_ptr<Draw> draw;
  };

  template <typename Body>
  void draw_from(const at::Generator& generator, Body body) {
    in_use_ = &generator;
    auto done = c10::make_scope_exit([this] { in_use_ = nullptr; });
    body(generator);
  }

  static void drop_mark(void* mark) { delete static_cast<Mark*>(mark); }

  static at::Tensor state_of(at::Generator generator) {
    std::lock_guard lock(generator.mutex());
    return generator.get_state();
  }

  static at::Generator copy_of(at::Generator generator) {
    std::lock_guard lock(generator.mutex());
    return generator.clone();
  }

  // Any state will do, not only a mark.
  static std::shared_ptr<Draw> draw_at(const at::Tensor& state) {
    if (const Mark* mark = state.storage().data_ptr().cast_context<Mark>(&drop_mark); mark && mark->draw->start) {
      return mark->draw;
    }
    auto generator = at::detail::createCPUGenerator();
    generator.set_state(state);
    return std::make_shared<Draw>(generator);
  }

  std::shared_ptr<Draw> upcoming_ = std::make_shared<Draw>();
  std::vector<std::shared_ptr<Draw>> suspended_;  // One for each private stretch that has begun.
  const at::Generator* in_use_ = nullptr;
};

// Stands just above the CPU kernel of an operator that takes a generator. Every draw passes through such an operator.
class DrawingKernel final : public c10::OperatorKernel {
 public:
  explicit DrawingKernel(size_t from_end) : from_end_(from_end) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    keys = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
    c10::IValue& given = (*stack)[stack->size() - from_end_];
    Draws& draws = *Draws::current();
    const bool is_ours = draws.needs_attention() && keys.highestBackendKey() == c10::BackendComponent::CPUBit &&
                         (given.isNone() || !given.toGenerator().defined() || given.toGenerator() == Draws::global());
    if (!is_ours) return op.redispatchBoxed(keys, stack);
    draws.draw([&](const at::Generator& generator) {
      given = generator;
      op.redispatchBoxed(keys, stack);
    });
  }

 private:
  const size_t from_end_;  // Of the generator among the arguments.
};

// Factories such as `randn` have a kernel of their own at that key, and then call `normal_` or its like.
inline void intercept_draws() {
  auto& dispatcher = c10::Dispatcher::singleton();
  constexpr auto key = c10::DispatchKey::BackendSelect;
  for (const auto& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    const bool is_known = name.getNamespace() == "aten" || name.getNamespace() == "opweave";
    if (!is_known || !op || op->hasKernelForDispatchKey(key)) continue;
    const auto& arguments = op->schema().arguments();
    for (size_t position = 0; position < arguments.size(); ++position) {
      if (arguments[position].type()->str() != "Generator?") continue;
      auto kernel = c10::KernelFunction::makeFromBoxedKernel(
          c10::BoxedKernel::makeFromFunctor(std::make_unique<DrawingKernel>(arguments.size() - position)));
      // Never destroyed, like the library.
      new c10::RegistrationHandleRAII(dispatcher.registerImpl(name, key, std::move(kernel), {}, nullptr, "opweave"));
    }
  }
}

TORCH_LIBRARY_FRAGMENT(opweave, library) {
  library.impl("get_random_state", c10::DispatchKey::BackendSelect, [] { return Draws::current()->mark(); });
  library.impl("set_random_state", c10::DispatchKey::BackendSelect,
               [](const at::Tensor& state) { Draws::current()->set_state(state); });
  library.def("begin_private_draws(Tensor state) -> ()",
              [](const at::Tensor& state) { Draws::current()->begin_private(state); });
  library.def("end_private_draws", [] {
    if (Draws& draws = *Draws::current(); draws.depth()) draws.end_private_down_to(draws.depth() - 1);
  });
  library.def("cut_draws", [] { Draws::current()->cut_chain(); });
  intercept_draws();
}

}  // namespace opweave
