#include <nanobind/stl/vector.h>

#include "cuda/operations.h"
#include "handlers/module.h"

namespace jaxggml {
namespace {

struct Cuda {
  using Context = ffi::PlatformStream<cudaStream_t>;
  // Without this, a call would split the CUDA graph around it.
  static constexpr std::initializer_list<ffi::Traits> kTraits = {ffi::Traits::kCmdBufferCompatible};

  static void run(cudaStream_t stream, const Call& call, const Product& product) {
    const auto path = call.path() == "hopper" ? cuda::Path::kHopper : cuda::Path::kAmpere;
    cuda::multiply(product, call.workspace(), path, stream);
  }

  static void run(cudaStream_t stream, const Call&, const Decoding& decoding) {
    cuda::decode(decoding, stream);
  }

  static void run(cudaStream_t stream, const Call&, const Encoding& encoding) {
    cuda::encode(encoding, stream);
  }
};

}  // namespace
}  // namespace jaxggml

NB_MODULE(_jaxggml_cuda, module) {
  jaxggml::define_targets<jaxggml::Cuda>(module);
  module.def("architectures", [] { return std::vector<int>{JAXGGML_ARCHITECTURES}; });
}
