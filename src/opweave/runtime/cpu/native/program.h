// A captured program. The encoding is written by encode.py.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/ScalarOps.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>
#include <atomic>
#include <cstring>

#include "reader.h"

namespace opweave {

// A strided view of a buffer.
struct Ref {
  explicit Ref(Reader& reader)
      : first_word(reader.position()),
        buffer(reader.next()),
        dtype(static_cast<c10::ScalarType>(reader.next())),
        offset(reader.next()),
        sizes(reader.list()),
        strides(reader.list()) {}

  // Its rank stays, so nothing is allocated.
  void read_again(Reader& reader) {
    reader.seek(first_word + 2);
    offset = reader.next();
    for (auto* numbers : {&sizes, &strides}) {
      reader.next();
      for (auto& number : *numbers) number = reader.next();
    }
  }

  // Strides that no element depends on are ignored.
  bool describes(const at::Tensor& tensor) const {
    if (tensor.layout() != c10::kStrided || tensor.scalar_type() != dtype || tensor.sizes() != sizes) return false;
    for (size_t dim = 0; dim < sizes.size(); ++dim) {
      if (sizes[dim] > 1 && tensor.strides()[dim] != strides[dim]) return tensor.numel() == 0;
    }
    return true;
  }

  int64_t extent_bytes() const {
    int64_t last = 0;
    for (size_t dim = 0; dim < sizes.size(); ++dim) {
      if (sizes[dim] == 0) return 0;
      last += (sizes[dim] - 1) * strides[dim];
    }
    return (last + 1) * c10::elementSize(dtype);
  }

  size_t first_word;
  int buffer;  // Negative: none.
  c10::ScalarType dtype;
  int64_t offset;
  std::vector<int64_t> sizes, strides;
};

struct Instruction {
  enum Kind { kTensor, kTensorList, kOptionalTensorList };
  struct Operand {
    size_t position;
    Kind kind;
    std::vector<Ref> refs;
    std::vector<at::Tensor> constants;  // Per ref: what stands in where it names no buffer.
  };

  std::vector<c10::OperatorHandle> kernels;      // Equivalent implementations.
  torch::jit::Stack arguments;                   // With gaps for the operands.
  std::vector<std::pair<size_t, size_t>> words;  // Per argument: where it begins and ends in the stream.
  std::vector<Operand> operands;
  std::vector<Ref> results;  // One per returned tensor.
  std::vector<int> buffers;  // All that it touches, once each.
  bool changes_size = false;
};

class Program {
 public:
  Program(Reader reader, const std::vector<std::string>& strings, const std::vector<at::Tensor>& constants)
      : uses(reader.next()) {
    for (auto count = reader.next(); count > 0; --count) {
      inputs.emplace_back(reader);
      written.push_back(reader.next());
      versioned_from.push_back(reader.next());
    }
    for (auto count = reader.next(); count > 0; --count) ++uses.at(outputs.emplace_back(reader).buffer);
    instructions.resize(reader.next());
    for (auto& instruction : instructions) {
      for (auto name : reader.list()) {
        instruction.kernels.push_back(
            c10::Dispatcher::singleton().findSchemaOrThrow(strings.at(name).c_str(), strings.at(name + 1).c_str()));
      }
      for (auto count = reader.next(); count > 0; --count) read_argument(reader, instruction, strings, constants);
      for (auto count = reader.next(); count > 0; --count) instruction.results.emplace_back(reader);
      instruction.buffers = reader.list<int>();
      for (int buffer : instruction.buffers) ++uses.at(buffer);
    }
    if (auto pairs = reader.list(); !pairs.empty()) prepare_resizing(std::move(reader), pairs);
  }

  // Gives new values to the sizes that are expressions in a call's lengths.
  void resize(c10::IntArrayRef sizes) {
    ++resizings;
    for (auto [position, size] : size_at_word_) stream_->overwrite(position, sizes.at(size));
    for (Ref* ref : changing_refs_) ref->read_again(*stream_);
    for (auto [argument, position] : changing_arguments_) {
      stream_->seek(position);
      *argument = read_value(*stream_, static_cast<Tag>(stream_->next()), {});
    }
  }

  // The plan's edges hold only for inputs shaped as captured, where none that is written overlaps another.
  bool accepts(const std::vector<at::Tensor>& tensors) const {
    if (tensors.size() != inputs.size()) return false;
    std::vector<std::tuple<const char*, int64_t, bool>> spans;
    spans.reserve(inputs.size());
    for (size_t i = 0; i < inputs.size(); ++i) {
      const auto& tensor = tensors[i];
      if (!tensor.is_cpu() || tensor.is_conj() || tensor.is_neg() || !inputs[i].describes(tensor)) return false;
      if (tensor.numel() == 0) continue;
      if (tensor._is_zerotensor() || !tensor.storage().data()) return false;
      spans.emplace_back(static_cast<const char*>(tensor.const_data_ptr()), inputs[i].extent_bytes(), written[i]);
    }
    std::sort(spans.begin(), spans.end());
    const char *any_end = nullptr, *written_end = nullptr;
    for (auto [start, bytes, is_written] : spans) {
      if (start < (is_written ? any_end : written_end)) return false;
      any_end = std::max(any_end, start + bytes);
      if (is_written) written_end = std::max(written_end, start + bytes);
    }
    return true;
  }

  std::vector<int> uses;  // Per buffer: instructions that touch it, and outputs that keep it.
  std::vector<Ref> inputs, outputs;
  std::vector<bool> written;        // Per input.
  std::vector<int> versioned_from;  // Per input: the first instruction whose write bumps its version, or -1.
  std::vector<Instruction> instructions;
  int64_t resizings = 0;

 private:
  enum Tag { kNone, kBool, kInt, kDouble, kString, kInts, kDoubles, kBools, kCpu, kNumber, kScalars, kOperand };

  void prepare_resizing(Reader stream, const std::vector<int64_t>& pairs) {
    stream_ = std::move(stream);
    for (size_t i = 0; i < pairs.size(); i += 2) size_at_word_.emplace_back(pairs[i], pairs[i + 1]);
    auto changes = [&](size_t begin, size_t end) {
      auto found = std::lower_bound(size_at_word_.begin(), size_at_word_.end(), std::pair<size_t, size_t>(begin, 0));
      return found != size_at_word_.end() && found->first < end;
    };
    auto note = [&](std::vector<Ref>& refs) {
      for (Ref& ref : refs) {
        if (changes(ref.first_word, ref.first_word + 5 + 2 * ref.sizes.size())) changing_refs_.push_back(&ref);
      }
    };
    note(inputs);
    note(outputs);
    for (auto& instruction : instructions) {
      const size_t before = changing_refs_.size() + changing_arguments_.size();
      note(instruction.results);
      for (auto& operand : instruction.operands) note(operand.refs);
      for (size_t i = 0; i < instruction.arguments.size(); ++i) {
        auto [begin, end] = instruction.words[i];
        auto& argument = instruction.arguments[i];
        if (!argument.isNone() && changes(begin, end)) changing_arguments_.emplace_back(&argument, begin);
      }
      instruction.changes_size = changing_refs_.size() + changing_arguments_.size() > before;
    }
  }

  static double read_double(Reader& reader) {
    int64_t bits = reader.next();
    double value;
    std::memcpy(&value, &bits, sizeof value);
    return value;
  }

  static c10::IValue read_value(Reader& reader, Tag tag, const std::vector<std::string>& strings) {
    auto nested = [&] { return read_value(reader, static_cast<Tag>(reader.next()), strings); };
    auto list_of = [&](auto list, auto read_item) {
      for (auto count = reader.next(); count > 0; --count) list.push_back(read_item());
      return c10::IValue(std::move(list));
    };
    switch (tag) {
      case kBool:
        return reader.next() != 0;
      case kInt:
        return reader.next();
      case kDouble:
        return read_double(reader);
      case kString:
        return strings.at(reader.next());
      case kInts:
        return list_of(c10::List<int64_t>(), [&] { return reader.next(); });
      case kDoubles:
        return list_of(c10::List<double>(), [&] { return read_double(reader); });
      case kBools:
        return list_of(c10::List<bool>(), [&] { return reader.next() != 0; });
      case kScalars:
        return list_of(c10::List<c10::Scalar>(), [&] { return nested().toScalar(); });
      case kCpu:
        return c10::Device(c10::kCPU);
      case kNumber:
        return at::native::wrapped_scalar_tensor(nested().toScalar());  // It takes no part in promotion.
      default:
        return {};
    }
  }

  static void read_argument(Reader& reader, Instruction& instruction, const std::vector<std::string>& strings,
                            const std::vector<at::Tensor>& constants) {
    const size_t first_word = reader.position();
    auto tag = static_cast<Tag>(reader.next());
    if (tag == kOperand) {
      auto& operand = instruction.operands.emplace_back();
      operand.position = instruction.arguments.size();
      operand.kind = static_cast<Instruction::Kind>(reader.next());
      for (auto count = reader.next(); count > 0; --count) {
        const Ref& ref = operand.refs.emplace_back(reader);
        auto constant = ref.buffer < 0 ? reader.next() : -1;
        operand.constants.push_back(constant < 0 ? at::Tensor() : constants.at(constant));
      }
    }
    instruction.arguments.push_back(read_value(reader, tag, strings));
    instruction.words.emplace_back(first_word, reader.position());
  }

  std::optional<Reader> stream_;
  std::vector<std::pair<size_t, size_t>> size_at_word_;  // In the stream's order.
  std::vector<Ref*> changing_refs_;
  std::vector<std::pair<c10::IValue*, size_t>> changing_arguments_;  // With their first words.
};

}  // namespace opweave
