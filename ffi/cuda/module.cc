// The CUDA module: its handler, and what it tells Python about the kernels.
#include <nanobind/stl/map.h>
#include <nanobind/stl/variant.h>

#include "cuda/card.h"
#include "cuda/chain.h"
#include "plan/handler.h"

namespace jaxggml {
namespace {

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
    cuda::run_chain(plan.launches(), bound,
                    {stream, on_hopper ? cuda::Path::kHopper : cuda::Path::kAmpere});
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
