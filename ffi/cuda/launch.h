// Checked kernel launches. A failure throws std::runtime_error.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <initializer_list>
#include <stdexcept>
#include <string>

namespace jaxggml::cuda {

inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string(action) + " failed: " + cudaGetErrorString(status));
}

inline int device_attribute(cudaDeviceAttr attribute) {
  int device, value;
  check(cudaGetDevice(&device), "finding the CUDA device");
  check(cudaDeviceGetAttribute(&value, attribute, device), "querying the CUDA device");
  return value;
}

// Kernels move 16 bytes at a time. XLA aligns every buffer at least that well.
inline void require_aligned(std::initializer_list<const void*> buffers) {
  for (const void* buffer : buffers) {
    if (reinterpret_cast<uintptr_t>(buffer) % 16) {
      throw std::invalid_argument("a buffer is not aligned to 16 bytes");
    }
  }
}

template <class Argument>
void launch(const void* kernel, dim3 grid, int threads, int shared_bytes, cudaStream_t stream,
            Argument argument) {
  void* arguments[] = {&argument};
  check(cudaLaunchKernel(kernel, grid, threads, arguments, shared_bytes, stream),
        "a kernel launch");
}

}  // namespace jaxggml::cuda
