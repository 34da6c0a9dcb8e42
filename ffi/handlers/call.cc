#include "handlers/call.h"

#include <optional>

#include "handlers/buffers.h"

namespace jaxggml {
namespace {

// In place of a gate's parts: it is the first half of each of up's matrices.
constexpr int64_t kMergedGate = 8;

// Half of each matrix's rows, as a stack of its own.
Stack half_of(Stack stack, int32_t which) {
  const bool tiled = stack.scale.row_shift == kScaleTileLog2;
  require(stack.rows % (tiled ? 2 << kScaleTileLog2 : 32) == 0, "merged halves must be aligned");
  stack.rows /= 2;
  const int32_t first = which * stack.rows;
  stack.data = stack.row(0, first);
  stack.bias = stack.bias.from(first);
  if (stack.scale.data) stack.scale.data = stack.scale.at(0, first);
  return stack;
}

XLA_FFI_Buffer copy_of(const ffi::AnyBuffer& buffer) {
  return {.struct_size = XLA_FFI_Buffer_STRUCT_SIZE,
          .dtype = static_cast<XLA_FFI_DataType>(buffer.element_type()),
          .data = buffer.untyped_data(),
          .rank = int64_t(buffer.dimensions().size()),
          .dims = const_cast<int64_t*>(buffer.dimensions().begin())};
}

}  // namespace

Call::Call(ffi::RemainingArgs operands, ffi::RemainingRets results, ffi::Dictionary attributes)
    : attributes_(attributes) {
  for (size_t i = 0; i < operands.size(); ++i) {
    const auto buffer = operands.get<ffi::AnyBuffer>(i);
    require(buffer.has_value(), "an operand is not an array");
    operands_.push_back(copy_of(*buffer));
  }
  for (size_t i = 0; i < results.size(); ++i) {
    auto buffer = results.get<ffi::AnyBuffer>(i);
    require(buffer.has_value(), "a result is not an array");
    results_.push_back(copy_of(**buffer));
  }
}

ffi::AnyBuffer Call::operand(size_t index) const {
  require(index < operands_.size(), "an operand is missing");
  return ffi::AnyBuffer(&operands_[index]);
}

ffi::AnyBuffer Call::result(size_t index) const {
  require(index < results_.size(), "a result is missing");
  return ffi::AnyBuffer(&results_[index]);
}

ffi::AnyBuffer Call::result_updating(size_t index, const ffi::AnyBuffer& before) {
  const ffi::AnyBuffer after = result(index);
  require(after.size_bytes() == before.size_bytes(), "a result must have the size of its cache");
  if (after.untyped_data() != before.untyped_data()) {
    copies_.push_back({after.untyped_data(), before.untyped_data(), after.size_bytes()});
  }
  return after;
}

// The bits of `parts` say which of data[G, N, row], scale[G, n, c] and bias[G, N] come next.
Stack Call::next_stack(std::string_view type_name, std::string_view parts_name) {
  const auto type = attribute<int64_t>(type_name), parts = attribute<int64_t>(parts_name);
  Stack stack;
  if (!(parts & 1)) return stack;

  const ffi::AnyBuffer data = next_operand();
  const BlockSize block = block_size(type);
  require(data.dimensions().size() == 3, "weights must have three axes");
  stack.data = static_cast<const uint8_t*>(data.untyped_data());
  stack.type = type;
  stack.count = narrow(data.dimensions()[0]);
  stack.rows = stack.pitch_rows = narrow(data.dimensions()[1]);
  stack.row_bytes = narrow(data.size_bytes() / stack.count / stack.rows);
  require(stack.row_bytes % block.bytes == 0, "a row must hold whole blocks");
  stack.columns = narrow(int64_t{stack.row_bytes} / block.bytes * block.values);
  if (parts & 2)
    stack.scale = scale_of(next_operand(), type, stack.count, stack.rows, stack.columns);
  if (parts & 4) {
    const ffi::AnyBuffer bias = next_operand();
    require(has_shape(bias, {stack.count, stack.rows}), "a bias must have one value per row");
    stack.bias = input(bias);
  }
  return stack;
}

Product Call::product_of(const ffi::AnyBuffer& x, int64_t sets, int64_t set_size) {
  Product product;
  Stack& up = product.up = next_stack("type", "parts");
  Stack& gate = product.gate = next_stack("gate_type", "gate_parts");
  require(up.data && x.dimensions()[2] == up.columns, "x and the weights must have the same K");
  if (attribute<int64_t>("gate_parts") == kMergedGate) gate = half_of(up, 0), up = half_of(up, 1);
  require(
      !gate.data || (gate.count == up.count && gate.rows == up.rows && gate.columns == up.columns),
      "the gate must have the weights' shape");
  const auto glu = attribute<int64_t>("glu");
  require(glu >= 0 && glu < static_cast<int64_t>(GluKind::kCount), "unknown glu");
  product.glu = {static_cast<GluKind>(glu), attribute<float>("glu_alpha"),
                 attribute<float>("glu_limit")};
  product.out = output(result(0), {sets, set_size, up.rows});
  product.jobs = narrow(sets * set_size);
  product.set_size = set_size;
  product.exact = attribute<int64_t>("exact");
  if (attributes_.contains("gain_at")) {
    product.norm = {shaped_input(operand(attribute<int64_t>("gain_at")), {up.columns}),
                    attribute<float>("epsilon")};
  }
  return product;
}

Residual Call::residual_of(Shape shape) const {
  if (!attributes_.contains("residual_at")) return {};
  return {shaped_input(operand(attribute<int64_t>("residual_at")), shape),
          attribute<float>("factor")};
}

Product Call::batched_product_of(const ffi::AnyBuffer& x) {
  const auto shape = x.dimensions();
  require(shape.size() == 3, "x must have three axes");
  Product product = product_of(x, shape[0], shape[1]);
  require(shape[0] == product.up.count, "x must have one batch per matrix");
  return product;
}

Product Call::mul_mat() {
  const ffi::AnyBuffer x = next_operand();
  Product product = batched_product_of(x);
  product.x = input(x);
  product.residual = residual_of({product.up.count, product.set_size.count, product.up.rows});
  return product;
}

Fp8Product Call::fp8_matmul() {
  const ffi::AnyBuffer x = next_operand();
  const auto scale = attribute<int64_t>("x_scale") ? std::optional(next_operand()) : std::nullopt;
  Fp8Product product{batched_product_of(x)};
  const auto is_fp8 = [](const Stack& w) { return !w.data || block_size(w.type).bytes == 1; };
  require(is_fp8(product.up) && is_fp8(product.gate), "the weights must be FP8");

  Fp8Activations& activations = product.activations;
  activations.rounded = x.element_type() == ffi::F8E4M3FN;
  product.x = activations.rounded ? InputFloats{x.untyped_data()} : input(x);
  require(scale || !activations.rounded, "FP8 activations need a scale");
  if (scale) {
    activations.scales = static_cast<const float*>(scale->untyped_data());
    activations.scale_per_token = has_shape(*scale, {x.dimensions()[0], x.dimensions()[1], 1});
    require(scale->element_type() == ffi::F32, "a scale must be float32");
    require(activations.scale_per_token || has_shape(*scale, {1, 1, 1}),
            "x_scale must be per tensor or per token");
  }
  return product;
}

Product Call::mul_mat_id() {
  const ffi::AnyBuffer x = next_operand(), ids = next_operand();
  const int32_t* chosen = ids_of(ids, 2);
  const int64_t tokens = ids.dimensions()[0], slots = ids.dimensions()[1];
  const auto shape = x.dimensions();
  require(shape.size() == 3 && shape[0] == tokens && (shape[1] == 1 || shape[1] == slots),
          "x must have one row per token, or one per id");
  Product product = product_of(x, tokens, slots);
  product.x = input(x);
  product.ids = chosen;
  product.input_per_set = shape[1] == 1;
  return product;
}

ExpertBlock Call::moe() {
  ExpertBlock block{.hidden = mul_mat_id()};
  const Product& hidden = block.hidden;
  const int64_t used = hidden.set_size.count, tokens = hidden.jobs / used;
  const int64_t width = hidden.up.columns;

  Product& down = block.down = hidden;
  down.up = next_stack("down_type", "down_parts");
  require(down.up.count == hidden.up.count && down.up.rows == width &&
              down.up.columns == hidden.up.rows,
          "down must have the transposed shape of up");
  down.gate = {};
  down.norm = {};
  down.x = {hidden.out.data, hidden.out.type};
  down.input_per_set = false;
  down.out = output(result(2), {tokens, used, width});

  block.weights = shaped_input(next_operand(), {tokens, used});
  if (attribute<int64_t>("addend")) block.addend = shaped_input(next_operand(), {tokens, width});
  block.residual = residual_of({tokens, width});
  block.out = output(result(3), {tokens, width});
  block.tokens = tokens;
  return block;
}

Routing Call::route() {
  const ffi::AnyBuffer logits = next_operand(), ids = result(1);
  const auto shape = logits.dimensions();
  require(shape.size() == 2, "logits must have two axes");
  Routing routing{.logits = input(logits), .ids = const_cast<int32_t*>(ids_of(ids, 2))};
  routing.tokens = narrow(shape[0]);
  routing.experts = narrow(shape[1]);
  routing.used = narrow(ids.dimensions()[1]);
  require(ids.dimensions()[0] == shape[0], "the result's shape does not fit the operands");
  routing.weights = output(result(0), {routing.tokens, routing.used});
  if (has_operand()) routing.bias = shaped_input(next_operand(), {routing.experts});

  routing.groups = narrow(attribute<int64_t>("groups"));
  routing.top_groups = narrow(attribute<int64_t>("top_groups"));
  const uint32_t group_size = routing.experts / routing.groups;
  require(routing.experts % routing.groups == 0 && routing.top_groups <= routing.groups &&
              routing.used <= routing.top_groups * group_size,
          "the groups do not hold enough experts");
  routing.two_per_group = attribute<int64_t>("group_top") > 1 && group_size > 1;
  routing.sigmoid = attribute<int64_t>("sigmoid");
  routing.normalize = attribute<int64_t>("normalize");
  routing.scale = attribute<float>("scale");
  return routing;
}

Normalizing Call::rms_norm() {
  const ffi::AnyBuffer x = next_operand();
  require(x.dimensions().size() == 2, "x must have two axes");
  const uint32_t rows = narrow(x.dimensions()[0]), columns = narrow(x.dimensions()[1]);
  const Norm norm{shaped_input(next_operand(), {columns}), attribute<float>("epsilon")};
  return {input(x), norm, output(result(0), {rows, columns}), rows, columns};
}

Workspace Call::workspace() const {
  if (results_.size() < 2) return {};
  const ffi::AnyBuffer bytes = result(1);
  return {static_cast<uint8_t*>(bytes.untyped_data()), bytes.size_bytes()};
}

Decoding Call::decoding_of(Shape shape, const Stack& stack) const {
  require(stack.data && block_size(stack.type).values > 1, "only block formats are decoded here");
  const ffi::AnyBuffer out = result(0);
  require(out.element_count() > 0, "operands must not be empty");
  return {.stack = stack,
          .count = static_cast<int64_t>(out.element_count()) / stack.columns,
          .out = output(out, shape)};
}

Decoding Call::dequantize() {
  const Stack stack = next_stack("type", "parts");
  return decoding_of({stack.count, stack.rows, stack.columns}, stack);
}

Decoding Call::get_rows() {
  const ffi::AnyBuffer ids = next_operand();
  const int32_t* chosen = ids_of(ids, 1);
  const Stack stack = next_stack("type", "parts");
  Decoding decoding = decoding_of({ids.dimensions()[0], stack.columns}, stack);
  decoding.ids = chosen;
  return decoding;
}

}  // namespace jaxggml
