#include "ops/rows.h"

namespace jaxggml {

Normalizing problem_of(const RmsNormStep& step) {
  return {.x = step.x.input(),
          .norm = {step.gain.input(), step.epsilon},
          .gate = step.gate.input(),
          .residual = {step.residual.input(), step.factor},
          .out = step.y.output(),
          .rows = uint32_t(narrow(step.size.rows)),
          .columns = uint32_t(narrow(step.size.K))};
}

Routing problem_of(const RouteStep& step) {
  const int64_t experts = step.size.E, groups = step.groups;
  require(groups > 0 && experts % groups == 0 && step.top_groups > 0 && step.top_groups <= groups &&
              step.size.used <= step.top_groups * (experts / groups),
          "the groups do not hold enough experts");
  return {.logits = step.logits.input(),
          .bias = step.bias.input(),
          .real = step.real.as<const bool>(),
          .weights = step.weights.output(),
          .ids = step.ids.as<int32_t>(),
          .tokens = uint32_t(narrow(step.size.T)),
          .experts = uint32_t(experts),
          .used = uint32_t(step.size.used),
          .groups = uint32_t(groups),
          .top_groups = uint32_t(step.top_groups),
          .two_per_group = step.group_top > 1 && experts > groups,
          .sigmoid = step.sigmoid,
          .normalize = step.normalize,
          .scale = step.scale};
}

SoftMax problem_of(const SoftMaxStep& step) {
  const Words axes = step.size.rows.axes;
  require(axes.size() <= SoftMax::kMostAxes, "x has too many axes");
  SoftMax s{.x = step.x.input(),
            .out = step.y.output(),
            .rows = uint32_t(narrow(step.size.rows)),
            .length = uint32_t(step.size.S),
            .scale = step.scale,
            .mask = step.mask.as<const uint8_t>(),
            .bias = step.bias.input(),
            .slopes = step.slopes.input(),
            .sinks = step.sinks.input(),
            .mask_length = uint32_t(step.mask ? step.mask.shape.back() : 1),
            .bias_length = uint32_t(step.bias ? step.bias.shape.back() : 1)};

  const auto note_strides = [&](const Array& term, uint32_t SoftMax::Places::* which) {
    if (!term) return;
    s.rank = axes.size();
    for (int64_t axis = s.rank - 1, stride = 1; axis >= 0; stride *= term.shape[axis--]) {
      SoftMax::Axis& entry = s.axes[s.rank - 1 - axis];
      entry.size = axes[axis];
      entry.strides.*which = term.shape[axis] == 1 ? 0 : stride;
    }
  };
  note_strides(step.mask, &SoftMax::Places::mask);
  note_strides(step.bias, &SoftMax::Places::bias);
  note_strides(step.slopes, &SoftMax::Places::slope);
  note_strides(step.sinks, &SoftMax::Places::sink);
  return s;
}

}  // namespace jaxggml
