// What the CPU and CUDA modules share: the FFI handler, which is handed out through nanobind.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <atomic>
#include <mutex>
#include <new>

#include "plan/decoding.h"

namespace jaxggml {

// A Backend has the variant `Step`, an FFI `Context`, `kTraits`, a name `kPlanType` for its
// plans, and `execute`, which runs one.
template <class Backend>
class Handler {
 public:
  static void define(nanobind::module_& module) {
    namespace nb = nanobind;
    module.attr("interface") = kInterface;
    module.attr("jaxlib_version") = nb::make_tuple(JAXGGML_JAXLIB_VERSION);
    module.def("targets", [] { return targets(static_cast<typename Backend::Step*>(nullptr)); });
    module.def("handlers", [] {
      nb::dict stages;
      stages["instantiate"] = nb::capsule(reinterpret_cast<void*>(instantiate));
      stages["execute"] = nb::capsule(reinterpret_cast<void*>(execute));
      return stages;
    });
  }

 private:
  using OwnPlan = Plan<typename Backend::Step>;

  // XLA keeps one for each compiled call. It shows the buffers only to a call that runs, so the
  // first of those builds the plan.
  struct State {
    static inline ffi::TypeId id = {};
    std::mutex building;
    std::atomic<bool> is_built = false;
    std::unique_ptr<const OwnPlan> plan;
  };

  template <class... Steps>
  static std::vector<std::string> targets(std::variant<Steps...>*) {
    return {"jaxggml_sequence", ("jaxggml_" + std::string(Steps::kName))...};
  }

  static XLA_FFI_Error* instantiate(XLA_FFI_CallFrame* frame) {
    // XLA first calls this as it registers the handler, and must know the type by then. A type that
    // Python registers before JAX has started its backend would arrive too late.
    static constexpr XLA_FFI_TypeInfo kInfo = ffi::MakeTypeInfo<State>();
    if (State::id.type_id == 0) {
      if (auto* error =
              ffi::Ffi::RegisterTypeId(frame->api, Backend::kPlanType, &State::id, &kInfo)) {
        return error;
      }
    }
    static const auto* handler =
        ffi::Ffi::BindInstantiate()
            .RemainingArgs()
            .RemainingRets()
            .Attrs()
            .To([](ffi::RemainingArgs, ffi::RemainingRets,
                   ffi::Dictionary) -> ffi::ErrorOr<std::unique_ptr<State>> {
              return std::make_unique<State>();
            })
            .release();
    return handler->Call(frame);
  }

  static XLA_FFI_Error* execute(XLA_FFI_CallFrame* frame) {
    static const auto* handler =
        ffi::Ffi::Bind()
            .Ctx<typename Backend::Context>()
            .template Ctx<ffi::State<State>>()
            .RemainingArgs()
            .RemainingRets()
            .Attrs()
            .To([](auto... frame) { return run(frame...); }, Backend::kTraits)
            .release();
    return handler->Call(frame);
  }

  static ffi::Error run(auto context, State* state, ffi::RemainingArgs operands,
                        ffi::RemainingRets results, ffi::Dictionary attributes) {
    const auto error = [](ffi::ErrorCode code, const char* message) {
      return ffi::Error(code, std::string("jaxggml: ") + message);
    };
    try {
      const std::vector<ffi::AnyBuffer> buffers = buffers_of(operands, results);
      if (!state->is_built) {
        const std::lock_guard lock(state->building);
        if (!state->plan) {
          state->plan =
              std::make_unique<OwnPlan>(decode_plan(attributes, buffers, operands.size()));
        }
        state->is_built = true;
      }
      std::vector<void*> addresses(buffers.size());
      for (size_t i = 0; i < buffers.size(); ++i) addresses[i] = buffers[i].untyped_data();
      Backend::execute(*state->plan, Binder{addresses}, context);
      return ffi::Error::Success();
    } catch (const std::invalid_argument& e) {
      return error(ffi::ErrorCode::kInvalidArgument, e.what());
    } catch (const std::bad_alloc&) {
      return error(ffi::ErrorCode::kResourceExhausted, "out of memory for scratch");
    } catch (const std::exception& e) {
      return error(ffi::ErrorCode::kInternal, e.what());
    }
  }
};

}  // namespace jaxggml
