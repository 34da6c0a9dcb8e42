#include <nanobind/stl/vector.h>

#include "cuda/attention/attend.h"
#include "cuda/operations.h"
#include "cuda/soft_max/soft_max.h"
#include "handlers/module.h"

namespace jaxggml {
namespace {

struct Cuda {
  using Context = ffi::PlatformStream<cudaStream_t>;
  // Without this, a call would split the CUDA graph around it.
  static constexpr std::initializer_list<ffi::Traits> kTraits = {ffi::Traits::kCmdBufferCompatible};
  static constexpr bool kIsCuda = true;

  static cuda::Path path_of(const Call& call) {
    return call.path() == "hopper" ? cuda::Path::kHopper : cuda::Path::kAmpere;
  }

  static void run(cudaStream_t stream, const Call& call, const Product& product) {
    if (!call.tensor_cores()) return cuda::matvec(product, call.workspace(), path_of(call), stream);
    cuda::matmul(product, call.workspace(), path_of(call), stream);
  }

  static void run(cudaStream_t stream, const Call& call, const ExpertBlock& block) {
    cuda::moe(block, call.tensor_cores(), call.workspace(), path_of(call), stream);
  }

  static void run(cudaStream_t stream, const Call& call, const Attention& attention) {
    cuda::attend(attention, call.workspace(), path_of(call), stream);
  }

  static void run(cudaStream_t stream, const Call& call, const SoftMax& problem) {
    cuda::soft_max(problem, call.workspace(), path_of(call), stream);
  }

  static void run(cudaStream_t stream, const Call&, const Routing& routing) {
    cuda::route(routing, stream);
  }

  static void run(cudaStream_t stream, const Call& call, const Fp8Product& product) {
    cuda::matmul(product, call.workspace(), path_of(call), stream);
  }

  static void run(cudaStream_t stream, const Call&, const Decoding& decoding) {
    cuda::decode(decoding, stream);
  }

  static void run(cudaStream_t stream, const Call& call, const Encoding& encoding) {
    cuda::encode(encoding, call.workspace(), path_of(call), stream);
  }
};

}  // namespace
}  // namespace jaxggml

NB_MODULE(_jaxggml_cuda, module) {
  jaxggml::define_targets<jaxggml::Cuda>(module);
  module.def("architectures", [] { return std::vector<int>{JAXGGML_ARCHITECTURES}; });
  module.def("workspace_bytes", [](bool tensor_cores, int64_t jobs, int64_t used, int64_t matrices,
                                   int64_t rows, int64_t columns, bool mixed) {
    const auto bytes =
        tensor_cores ? jaxggml::cuda::matmul_workspace : jaxggml::cuda::matvec_workspace;
    return bytes({jobs, used, matrices, rows, columns, mixed});
  });
  module.def("set_rows_workspace_bytes", jaxggml::cuda::encode_workspace);
  module.def("soft_max_workspace_bytes", jaxggml::cuda::soft_max_workspace);
  module.def("attention_workspace_bytes", [](const std::vector<uint32_t>& sizes, bool exact) {
    return jaxggml::cuda::attention_workspace(
        {sizes.at(0), sizes.at(1), sizes.at(2), sizes.at(3), sizes.at(4), sizes.at(5), sizes.at(6)},
        exact);
  });
}
