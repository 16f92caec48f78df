// Dropout masks, drawn as PyTorch's generator draws them.
#pragma once

#include <ATen/CPUGeneratorImpl.h>

#include "tensors.h"

namespace opweave {

// Offered only for a row-major mask, and after a check that this release of PyTorch draws the same.
inline Tensor& bernoulli(Tensor& mask, double probability, std::optional<at::Generator> chosen) {
  auto generator = chosen.value_or(at::detail::getDefaultCPUGenerator());
  std::lock_guard lock(generator.mutex());
  auto* own = generator.get<at::CPUGeneratorImpl>();
  auto engine = own->engine();
  auto data = engine.data();
  int unread = data.left_ - 1;
  auto draw = [&](auto* values) { draw_bernoulli(data.state_.data(), unread, probability, values, mask.numel()); };
  mask.scalar_type() == at::kDouble ? draw(values_of<double>(mask)) : draw(floats(mask));
  data.left_ = unread + 1;
  data.next_ = data.state_.size() - unread;
  engine.set_data(data);
  own->set_engine(engine);
  return mask;
}

}  // namespace opweave
