// What the CPU and CUDA modules share: one FFI target per operation, handed out through nanobind.
#pragma once

#include <nanobind/nanobind.h>

#include <new>
#include <string>

#include "handlers/call.h"

namespace jaxggml {

// A Backend has an FFI `Context`, `kTraits` and `kIsCuda`, and overloads `run(context, call,
// problem)`.
template <class Backend, auto kParse>
XLA_FFI_Error* handle(XLA_FFI_CallFrame* frame) {
  static const auto* handler =
      ffi::Ffi::Bind()
          .Ctx<typename Backend::Context>()
          .RemainingArgs()
          .RemainingRets()
          .Attrs()
          .To(
              [](auto context, ffi::RemainingArgs operands, ffi::RemainingRets results,
                 ffi::Dictionary attributes) {
                const auto error = [](ffi::ErrorCode code, const char* message) {
                  return ffi::Error(code, std::string("jaxggml: ") + message);
                };
                try {
                  Call call(operands, results, attributes);
                  Backend::run(context, call, (call.*kParse)());
                  return ffi::Error::Success();
                } catch (const std::invalid_argument& e) {
                  return error(ffi::ErrorCode::kInvalidArgument, e.what());
                } catch (const std::bad_alloc&) {
                  return error(ffi::ErrorCode::kResourceExhausted, "out of memory for scratch");
                } catch (const std::exception& e) {
                  return error(ffi::ErrorCode::kInternal, e.what());
                }
              },
              Backend::kTraits)
          .release();
  return handler->Call(frame);
}

template <class Backend>
void define_targets(nanobind::module_& module) {
  module.attr("ffi_version") = nanobind::make_tuple(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);
  module.def("targets", [] {
    nanobind::dict targets;
    const auto add = [&](const char* name, XLA_FFI_Handler* handler) {
      targets[name] = nanobind::capsule(reinterpret_cast<void*>(handler));
    };
    add("jaxggml_mul_mat", handle<Backend, &Call::mul_mat>);
    add("jaxggml_mul_mat_id", handle<Backend, &Call::mul_mat_id>);
    add("jaxggml_dequantize", handle<Backend, &Call::dequantize>);
    add("jaxggml_get_rows", handle<Backend, &Call::get_rows>);
    add("jaxggml_quantize", handle<Backend, &Call::quantize>);
    add("jaxggml_set_rows", handle<Backend, &Call::set_rows>);
    add("jaxggml_route", handle<Backend, &Call::route>);
    add("jaxggml_soft_max", handle<Backend, &Call::soft_max>);
    add("jaxggml_flash_attn", handle<Backend, &Call::flash_attn>);
    if constexpr (Backend::kIsCuda) {
      add("jaxggml_fp8_matmul", handle<Backend, &Call::fp8_matmul>);
      add("jaxggml_moe", handle<Backend, &Call::moe>);
    }
    return targets;
  });
}

}  // namespace jaxggml
