// Turns the operands of an FFI call into the problem that they describe.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <string_view>

#include "core/attention.h"
#include "core/problems.h"
#include "core/soft_max.h"
#include "xla/ffi/api/ffi.h"

namespace jaxggml {

namespace ffi = xla::ffi;

// Each method checks what it reads, and throws std::invalid_argument if that is malformed.
class Call {
 public:
  Call(ffi::RemainingArgs operands, ffi::RemainingRets results, ffi::Dictionary attributes)
      : operands_(operands), results_(results), attributes_(attributes) {}

  Product mul_mat();        // x[G, M, K], up, gate -> [G, M, N]
  Product mul_mat_id();     // x[T, 1 or k, K], ids[T, k], up, gate -> [T, k, N]
  Fp8Product fp8_matmul();  // x[G, M, K], x_scale[G, M, 1] or [1, 1, 1] if given, up, gate
  Decoding dequantize();    // stack -> [G, N, K]
  Decoding get_rows();      // ids[n], stack -> [n, K]
  Encoding quantize();      // x[..., K], perhaps scale[G, n, c] -> [..., row_bytes]

  // w[*B, S, *I, row], ids[1 or B, n], rows[B, n, I, K], perhaps scale[G, n, c]
  // -> w in the same buffer, workspace
  Encoding set_rows();

  // The operands of mul_mat_id, then down, weights[T, k] and perhaps addend[T, D]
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

  // The kernel path that the program was compiled for, such as "avx2" or "hopper".
  std::string_view path() const { return attribute<std::string_view>("path"); }

  // Whether a CUDA product is for the matmul kernels, rather than the matvec.
  bool tensor_cores() const { return attribute<int64_t>("tensor_cores"); }

  // The optional second result.
  Workspace workspace() const;

 private:
  template <class T>
  T attribute(std::string_view name) const {
    const auto value = attributes_.get<T>(name);
    if (!value.has_value()) throw std::invalid_argument("bad attribute " + std::string(name));
    return *value;
  }

  bool has_operand() const { return taken_ < operands_.size(); }
  ffi::AnyBuffer next_operand();
  ffi::AnyBuffer result(size_t index) const;
  Stack next_stack(std::string_view type_name, std::string_view parts_name);
  Product product_of(const ffi::AnyBuffer& x, int64_t sets, int64_t set_size);
  Product batched_product_of(const ffi::AnyBuffer& x);
  Encoding encoding_of(const ffi::AnyBuffer& x);
  Decoding decoding_of(std::initializer_list<int64_t> shape, const Stack& stack) const;

  ffi::RemainingArgs operands_;
  ffi::RemainingRets results_;
  ffi::Dictionary attributes_;
  size_t taken_ = 0;
};

}  // namespace jaxggml
