// A check on a tensor's values that stays inside the program.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "tensors.h"

namespace opweave {

// Python raises the error, so that it has eager's type and shows values as eager does.
inline void require(const Tensor& condition, const MaybeTensor& shown, std::string_view error,
                    std::string_view message) {
  if (condition._is_all_true().is_nonzero()) return;
  torch::jit::Stack arguments{shown, std::string(error), std::string(message)};
  c10::Dispatcher::singleton().findSchemaOrThrow("opweave::fail", "").callBoxed(arguments);
}

}  // namespace opweave
