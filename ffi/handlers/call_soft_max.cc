#include "handlers/buffers.h"

namespace jaxggml {

SoftMax Call::soft_max() {
  const ffi::AnyBuffer x = next_operand(), out = result(0);
  const auto shape = x.dimensions();
  const int rank = shape.size() - 1;
  require(rank >= 0 && rank <= SoftMax::kMostAxes, "x has too few axes or too many");
  require(std::ranges::equal(shape, out.dimensions()), "the result's shape does not fit x");
  SoftMax s{.x = input(x), .out = {out.untyped_data(), float_type(out)}};
  s.length = narrow(shape[rank]);
  s.rows = narrow(x.element_count() / s.length);
  s.scale = attribute<float>("scale");

  // Notes the operand's strides, and gives the length of its rows.
  const auto broadcast = [&](const ffi::AnyBuffer& operand, uint32_t SoftMax::Places::* which) {
    const auto own = operand.dimensions();
    require(std::ranges::equal(own, shape, [](int64_t a, int64_t b) { return a == 1 || a == b; }),
            "an operand does not broadcast to x");
    s.rank = rank;
    for (int64_t axis = rank - 1, stride = 1; axis >= 0; stride *= own[axis--]) {
      SoftMax::Axis& entry = s.axes[rank - 1 - axis];
      entry.size = shape[axis];
      entry.strides.*which = own[axis] == 1 ? 0 : stride;
    }
    return own[rank];
  };
  const auto one_per_row = [&](uint32_t SoftMax::Places::* which) {
    const ffi::AnyBuffer operand = next_operand();
    require(broadcast(operand, which) == 1, "slopes and sinks must not vary along a row");
    return input(operand);
  };

  Presence next_is_present(attribute<int64_t>("present"));
  if (next_is_present()) {
    const ffi::AnyBuffer mask = next_operand();
    require(mask.element_type() == ffi::PRED, "a mask must be boolean");
    s.mask = static_cast<const uint8_t*>(mask.untyped_data());
    s.mask_length = broadcast(mask, &SoftMax::Places::mask);
  }
  if (next_is_present()) {
    const ffi::AnyBuffer bias = next_operand();
    s.bias = input(bias);
    s.bias_length = broadcast(bias, &SoftMax::Places::bias);
  }
  if (next_is_present()) s.slopes = one_per_row(&SoftMax::Places::slope);
  if (next_is_present()) s.sinks = one_per_row(&SoftMax::Places::sink);
  return s;
}

}  // namespace jaxggml
