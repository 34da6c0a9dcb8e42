// The CUDA module: runs a plan as a chain of kernels, each of which may overlap the one before.
#include <nanobind/stl/map.h>
#include <nanobind/stl/variant.h>

#include <optional>

#include "cuda/card.h"
#include "cuda/context.h"
#include "ops/products.h"
#include "plan/handler.h"

namespace jaxggml {
namespace {

using Launches = std::span<const Plan<cuda::Step>::Launch>;

bool runs_experts(const Plan<cuda::Step>::Launch& launch) {
  const cuda::Step& step = launch.steps[0];
  return std::holds_alternative<MoeStep>(step) || std::holds_alternative<MulMatIdStep>(step);
}

// The first `mul_mat` among these, unless experts come before it.
std::optional<Product> next_product(Launches launches, const Binder& bound) {
  for (const auto& launch : launches) {
    const cuda::Step& step = launch.steps[0];
    if (const auto* product = std::get_if<MulMatStep>(&step)) return problem_of(bound(*product));
    if (runs_experts(launch)) break;
  }
  return std::nullopt;
}

// The first of these, if it continues the launch before and has such a step.
template <class Own>
const Own* continuation(Launches launches) {
  return !launches.empty() && launches[0].continues ? std::get_if<Own>(&launches[0].steps[0])
                                                    : nullptr;
}

struct Cuda {
  using Step = cuda::Step;
  using Context = ffi::PlatformStream<cudaStream_t>;
  // Without this, a call would split the CUDA graph around it.
  static constexpr std::initializer_list<ffi::Traits> kTraits = {ffi::Traits::kCmdBufferCompatible};
  static constexpr char kPlanType[] = "jaxggml_cuda_plan";

  static void execute(const Plan<Step>& plan, const Binder& bound, cudaStream_t stream) {
    plan.copy_updated(bound, [&](void* to, const void* from, size_t bytes) {
      cuda::check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream),
                  "copying a cache");
    });
    // The program may have been compiled for another card.
    const bool on_hopper = plan.path() == "hopper" && cuda::loaded_code().architecture >= 90;
    const cuda::Queue first{stream, on_hopper ? cuda::Path::kHopper : cuda::Path::kAmpere};
    const Launches launches = plan.launches();
    const bool has_experts = std::ranges::any_of(launches, runs_experts);
    const auto context_of = [&](size_t i, const Product* next = nullptr) {
      const auto start = launches[i].can_read_ahead ? cuda::Start::kReadAhead : cuda::Start::kEarly;
      return cuda::Context{i ? first.then(start) : first, {next, has_experts}};
    };
    for (size_t i = 0; i < launches.size(); ++i) {
      const Step& step = launches[i].steps[0];
      const auto* store = std::get_if<RopeStoreStep>(&step);
      if (const auto* attention = continuation<FlashAttnStep>(launches.subspan(i + 1));
          store && attention) {
        cuda::run(bound(*store), context_of(i), bound(*attention), context_of(i + 1));
        ++i;
        continue;
      }
      const bool looks_ahead =
          std::holds_alternative<MulMatStep>(step) || std::holds_alternative<MulMatIdStep>(step);
      const auto next = next_product(looks_ahead ? launches.subspan(i + 1) : Launches{}, bound);
      launches[i].run(bound, context_of(i, next ? &*next : nullptr));
    }
  }
};

size_t workspace_bytes(const Attributes& attributes, const std::vector<int64_t>& layouts) {
  WordReader words(layouts);
  const auto step = StepReader(attributes, words, nullptr, 0).read<cuda::Step>();
  const auto ask = [](const auto& own) -> size_t {
    if constexpr (requires { own.workspace; }) return cuda::workspace_bytes(own);
    return 0;
  };
  return std::visit(ask, step);
}

}  // namespace
}  // namespace jaxggml

NB_MODULE(_jaxggml_cuda, module) {
  jaxggml::Handler<jaxggml::Cuda>::define(module);
  module.def("workspace_bytes", jaxggml::workspace_bytes);
  module.def("architectures", [] { return std::vector<int>{JAXGGML_MACHINE_CODE}; });
  module.def("ptx_architectures", [] { return std::vector<int>{JAXGGML_PTX}; });
  module.def("loaded_code", [] {
    const auto [architecture, has_wgmma] = jaxggml::cuda::loaded_code();
    return nanobind::make_tuple(architecture, has_wgmma);
  });
}
