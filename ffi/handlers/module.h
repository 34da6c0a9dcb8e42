// What the CPU and CUDA modules share: one FFI target per operation, handed out through nanobind.
#pragma once

#include <nanobind/nanobind.h>

#include <new>
#include <string>

#include "handlers/call.h"

namespace jaxggml {

// Rises with each change to the calls' operands or attributes, as does its twin in _native.py.
inline constexpr int kInterfaceVersion = 3;

// A Backend has an FFI `Context` and `kTraits`, and overloads `run(context, call, problem)`.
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
                  const auto problem = (call.*kParse)();
                  for (const Copy& copy : call.copies()) Backend::run(context, call, copy);
                  Backend::run(context, call, problem);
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

// `own` are the parsers of operations that only this backend has.
template <class Backend>
void define_targets(nanobind::module_& module, auto... own) {
  module.attr("ffi_version") = nanobind::make_tuple(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);
  module.attr("interface_version") = kInterfaceVersion;
  module.def("targets", [=] {
    nanobind::dict targets;
    const auto add = [&](auto parser) {
      XLA_FFI_Handler* handler = handle<Backend, decltype(parser)::kParse>;
      targets[("jaxggml_" + std::string(parser.name)).c_str()] =
          nanobind::capsule(reinterpret_cast<void*>(handler));
    };
    for_each_parser(add);
    add(Parser<&Call::sequence>{"sequence"});
    (add(own), ...);
    return targets;
  });
}

}  // namespace jaxggml
