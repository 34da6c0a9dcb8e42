#include <algorithm>
#include <cstdlib>

#include "cuda/card.h"
#include "cuda/wgmma_ptx.cuh"

namespace jaxggml::cuda {
namespace {

constexpr int kWarpgroupThreads = 128;

// Never launched. It is compiled like every other kernel, so its attributes speak for them all.
__global__ void __launch_bounds__(ptx::kHasWgmma ? kWarpgroupThreads : 32) witness() {}

Code ask_driver() {
  cudaFuncAttributes attributes;
  const cudaError_t status = cudaFuncGetAttributes(&attributes, witness);
  if (status != cudaSuccess) {
    const std::string card =
        std::to_string(10 * device_attribute(cudaDevAttrComputeCapabilityMajor) +
                       device_attribute(cudaDevAttrComputeCapabilityMinor));
    throw std::runtime_error("the CUDA kernels do not load on sm_" + card + " (" +
                             cudaGetErrorString(status) +
                             "). Install again with JAXGGML_CUDA=" + card);
  }
  return {attributes.ptxVersion, attributes.maxThreadsPerBlock == kWarpgroupThreads};
}

// JAXGGML_CUDA_SHARED_KIB lowers this, so that a large GPU can test the plans of a small one.
int most_shared_bytes() {
  constexpr long kSmallestCardKiB = 99, kMostKiB = 1024;
  const char* setting = std::getenv("JAXGGML_CUDA_SHARED_KIB");
  if (!setting || !*setting) return kMostKiB << 10;
  char* rest;
  const long kib = std::strtol(setting, &rest, 10);
  if (*rest || kib < kSmallestCardKiB) {
    throw std::invalid_argument("JAXGGML_CUDA_SHARED_KIB must be a number from 99 up; got '" +
                                std::string(setting) + "'");
  }
  return std::min(kib, kMostKiB) << 10;
}

}  // namespace

Code loaded_code() {
  thread_local int known_device = -1;
  thread_local Code code;
  if (const int device = current_device(); device != known_device) {
    code = ask_driver();
    known_device = device;
  }
  return code;
}

Card Card::current(Path wish) {
  static const int most_bytes = most_shared_bytes();
  const Code code = loaded_code();
  const Path path = code.architecture >= 90 ? wish : Path::kAmpere;
  return {.multiprocessors = device_attribute(cudaDevAttrMultiProcessorCount),
          .shared_bytes =
              std::min(device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin), most_bytes),
          .path = path,
          .has_wgmma = path == Path::kHopper && code.has_wgmma,
          .has_fp8_cores = code.architecture >= 89};
}

}  // namespace jaxggml::cuda
