// Turns the operands of an FFI call into the problem that they describe.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <tuple>
#include <variant>
#include <vector>

#include "core/attention.h"
#include "core/problems.h"
#include "core/rope_store.h"
#include "core/soft_max.h"
#include "search/problem.h"
#include "xla/ffi/api/ffi.h"

namespace jaxggml {

namespace ffi = xla::ffi;

struct Step;
using Sequence = std::vector<Step>;

struct Copy {
  void* to;
  const void* from;
  size_t bytes;
};

// Each method checks what it reads, and throws std::invalid_argument if that is malformed.
class Call {
 public:
  Call(ffi::RemainingArgs operands, ffi::RemainingRets results, ffi::Dictionary attributes);

  // A product's operands may include a norm's gain[K] and a residual in the result's shape. If so,
  // the attributes `gain_at` and `residual_at` say where.
  Product mul_mat();        // x[G, M, K], up, gate -> [G, M, N]
  Product mul_mat_id();     // x[T, 1 or k, K], ids[T, k], up, gate -> [T, k, N]
  Fp8Product fp8_matmul();  // x[G, M, K], x_scale[G, M, 1] or [1, 1, 1] if given, up, gate
  Decoding dequantize();    // stack -> [G, N, K]
  Decoding get_rows();      // ids[n], stack -> [n, K]
  Encoding quantize();      // x[..., K], perhaps scale[G, n, c] -> [..., row_bytes]
  Search search();          // x[..., K], perhaps importance[..., K] -> [..., row_bytes]; CPU only

  // w[*B, S, *I, row], ids[1 or B, n], rows[B, n, I, K], perhaps scale[G, n, c]
  // -> w in the same buffer, workspace
  Encoding set_rows();

  // The operands of mul_mat_id, then down, weights[T, k] and, if `addend` says so, addend[T, D]
  // -> hidden[T, k, F], workspace, each expert's output[T, k, D], [T, D]
  ExpertBlock moe();
  Routing route();  // logits[T, E], perhaps bias[E] -> weights[T, k], ids[T, k]

  // q[B, T, H, D], k and v as stacks [B * S, Hkv, row], then those that `present` marks of
  // q_offset, query lengths and key lengths, each [1 or B], mask and bias, which broadcast to
  // [B, H, T, S], and sinks[H] -> [B, T, H, Dv], workspace, perhaps the residual [B, T, H]
  Attention flash_attn();

  // x[..., S], then those that `present` marks of mask, bias, slopes and sinks, which have its rank
  // and broadcast to it -> [..., S], workspace
  SoftMax soft_max();

  Normalizing rms_norm();  // x[rows, K], gain[K] -> [rows, K]

  // keys and values [B, S, Hkv, row], q[B, T, H, D], k and v [B, T, Hkv, D or Dv], cos and sin
  // [1 or B, T, pairs], offsets and lengths [1 or B], then those that `present` marks of the two
  // caches' scales and the gains[D] of q and k -> keys and values in the same buffers, q
  RopeStore rope_store();

  // Several of the above, in order; see call_sequence.cc.
  Sequence sequence();

  // What must be copied first. A result that updates an operand normally shares its buffer, but
  // in a loop XLA may point either of them into a stack of slices.
  const std::vector<Copy>& copies() const { return copies_; }

  // In a sequence: whether no earlier step writes any operand but these.
  bool only_written(std::initializer_list<const void*> operands) const;

  // The kernel path that the program was compiled for, such as "avx2" or "hopper".
  std::string_view path() const { return attribute<std::string_view>("path"); }

  // Whether a CUDA product is for the matmul kernels, rather than the matvec.
  bool tensor_cores() const { return attribute<int64_t>("tensor_cores"); }

  // The optional second result.
  Workspace workspace() const;

 private:
  explicit Call(ffi::Dictionary attributes) : attributes_(attributes) {}

  template <class T>
  T attribute(std::string_view name) const {
    const auto value = attributes_.get<T>(name);
    if (!value.has_value()) throw std::invalid_argument("bad attribute " + std::string(name));
    return *value;
  }

  bool has_operand() const { return taken_ < operands_.size(); }
  ffi::AnyBuffer operand(size_t index) const;
  ffi::AnyBuffer next_operand() { return operand(taken_++); }
  ffi::AnyBuffer result(size_t index) const;
  ffi::AnyBuffer result_updating(size_t index, const ffi::AnyBuffer& before);
  Stack next_stack(std::string_view type_name, std::string_view parts_name);
  Product product_of(const ffi::AnyBuffer& x, int64_t sets, int64_t set_size);
  Product batched_product_of(const ffi::AnyBuffer& x);
  Residual residual_of(std::initializer_list<int64_t> shape) const;
  Encoding encoding_of(const ffi::AnyBuffer& x, const ffi::AnyBuffer& out, int64_t type,
                       bool scaled);
  Decoding decoding_of(std::initializer_list<int64_t> shape, const Stack& stack) const;

  std::vector<XLA_FFI_Buffer> operands_, results_;
  std::vector<const void*> written_;  // The operands that earlier steps write.
  std::vector<Copy> copies_;
  ffi::Dictionary attributes_;
  size_t taken_ = 0;
};

struct Step {
  using Problem = std::variant<Product, Fp8Product, ExpertBlock, Routing, Decoding, Encoding,
                               Attention, SoftMax, Normalizing, RopeStore>;

  Call call;
  Problem problem;
};

// The products at the front of `steps` that `can_join`, and of which none reads another's result.
std::vector<Product> joinable(std::span<const Step> steps,
                              bool (*can_join)(std::span<const Product>, const Call& last));

template <auto kMethod>
struct Parser {
  static constexpr auto kParse = kMethod;
  std::string_view name;
};

inline constexpr std::tuple kParsers = {
    Parser<&Call::mul_mat>{"mul_mat"},       Parser<&Call::mul_mat_id>{"mul_mat_id"},
    Parser<&Call::fp8_matmul>{"fp8_matmul"}, Parser<&Call::moe>{"moe"},
    Parser<&Call::route>{"route"},           Parser<&Call::dequantize>{"dequantize"},
    Parser<&Call::get_rows>{"get_rows"},     Parser<&Call::quantize>{"quantize"},
    Parser<&Call::set_rows>{"set_rows"},     Parser<&Call::flash_attn>{"flash_attn"},
    Parser<&Call::soft_max>{"soft_max"},     Parser<&Call::rms_norm>{"rms_norm"},
    Parser<&Call::rope_store>{"rope_store"}};

void for_each_parser(auto visit) {
  std::apply([&](auto... parsers) { (visit(parsers), ...); }, kParsers);
}

}  // namespace jaxggml
