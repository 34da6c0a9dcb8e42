// Checked kernel launches. A failure throws std::runtime_error.
#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <stdexcept>
#include <string>

namespace jaxggml::cuda {

inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string(action) + " failed: " + cudaGetErrorString(status));
}

inline int current_device() {
  int device;
  check(cudaGetDevice(&device), "finding the CUDA device");
  return device;
}

inline int device_attribute(cudaDeviceAttr attribute) {
  int value;
  check(cudaDeviceGetAttribute(&value, attribute, current_device()), "querying the CUDA device");
  return value;
}

// Kernels move 16 bytes at a time. XLA aligns every buffer at least that well.
inline bool are_aligned(std::initializer_list<const void*> buffers) {
  return std::ranges::all_of(
      buffers, [](const void* buffer) { return reinterpret_cast<uintptr_t>(buffer) % 16 == 0; });
}

inline void require_aligned(std::initializer_list<const void*> buffers) {
  if (!are_aligned(buffers)) throw std::invalid_argument("a buffer is not aligned to 16 bytes");
}

inline void require_workspace(bool large_enough) {
  if (!large_enough) throw std::invalid_argument("this product needs a larger workspace");
}

inline void allow_shared_bytes(const void* kernel, int bytes) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
        "reserving shared memory");
}

inline void prefer_shared_memory(const void* kernel, int percent) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, percent),
        "reserving shared memory");
}

// Call this for a small kernel that overlaps a product. A multiprocessor must be idle to change its
// shared-memory carveout, so the two kernels can run on it together only if they use the same one.
inline void prefer_max_shared_memory(const void* kernel) { prefer_shared_memory(kernel, 100); }

struct LaunchShape {
  dim3 grid;
  int threads;
  int shared_bytes = 0;
  // These two need sm_90.
  bool early = false;  // Programmatic dependent launch; queue.h has the rules.
  dim3 cluster = 1;
};

template <class Argument>
void launch(const void* kernel, const LaunchShape& shape, cudaStream_t stream, Argument argument) {
  cudaLaunchAttribute attributes[2];
  cudaLaunchConfig_t config{.gridDim = shape.grid,
                            .blockDim = dim3(shape.threads),
                            .dynamicSmemBytes = static_cast<size_t>(shape.shared_bytes),
                            .stream = stream,
                            .attrs = attributes};
  if (shape.early) {
    attributes[config.numAttrs++] = {.id = cudaLaunchAttributeProgrammaticStreamSerialization,
                                     .val = {.programmaticStreamSerializationAllowed = 1}};
  }
  if (const dim3 size = shape.cluster; size.x * size.y * size.z > 1) {
    attributes[config.numAttrs++] = {.id = cudaLaunchAttributeClusterDimension,
                                     .val = {.clusterDim = {size.x, size.y, size.z}}};
  }
  void* arguments[] = {&argument};
  check(cudaLaunchKernelExC(&config, kernel, arguments), "a kernel launch");
}

}  // namespace jaxggml::cuda
