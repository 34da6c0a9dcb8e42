#include "plan/decoding.h"

namespace jaxggml {
namespace {

using Numbers = ffi::Span<const int64_t>;

template <class T>
T get(const ffi::Dictionary& attributes, std::string_view name) {
  const auto value = attributes.get<T>(name);
  if (!value.has_value()) throw std::invalid_argument("bad attribute " + std::string(name));
  return *value;
}

std::vector<int64_t> copy_of(Numbers numbers) { return {numbers.begin(), numbers.end()}; }

Attributes copy_of(const ffi::Dictionary& set) {
  Attributes copy;
  for (const std::string_view name : set) {
    auto& value = copy[std::string(name)];
    if (const auto integer = set.get<int64_t>(name); integer.has_value()) {
      value = *integer;
    } else if (const auto real = set.get<float>(name); real.has_value()) {
      value = double{*real};
    } else {
      value = std::string(get<std::string_view>(set, name));
    }
  }
  return copy;
}

}  // namespace

std::vector<ffi::AnyBuffer> buffers_of(ffi::RemainingArgs operands, ffi::RemainingRets results) {
  std::vector<ffi::AnyBuffer> buffers;
  buffers.reserve(operands.size() + results.size());
  for (size_t i = 0; i < operands.size(); ++i) {
    const auto buffer = operands.get<ffi::AnyBuffer>(i);
    require(buffer.has_value(), "an operand is not an array");
    buffers.push_back(*buffer);
  }
  for (size_t i = 0; i < results.size(); ++i) {
    auto buffer = results.get<ffi::AnyBuffer>(i);
    require(buffer.has_value(), "a result is not an array");
    buffers.push_back(**buffer);
  }
  return buffers;
}

EncodedPlan decode_plan(ffi::Dictionary attributes, std::span<const ffi::AnyBuffer> buffers,
                        size_t operands) {
  const auto interface = attributes.get<std::string_view>("interface");
  if (!interface.has_value() || *interface != kInterface) {
    throw std::invalid_argument(
        "this program was exported by another version of jaxggml (its interface is " +
        std::string(interface.has_value() ? *interface : "unnamed") + ", and this one's is " +
        kInterface + "); export it again");
  }
  EncodedPlan plan{.path = std::string(get<std::string_view>(attributes, "path")),
                   .layouts = copy_of(get<Numbers>(attributes, "layouts")),
                   .first_result = int32_t(operands)};
  for (std::string name; attributes.contains(name = std::to_string(plan.sets.size()));) {
    plan.sets.push_back(copy_of(get<ffi::Dictionary>(attributes, name)));
  }
  for (const ffi::AnyBuffer& buffer : buffers) {
    plan.buffers.push_back({copy_of(buffer.dimensions()), int64_t(buffer.size_bytes())});
  }
  return plan;
}

}  // namespace jaxggml
