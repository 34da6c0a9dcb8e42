// Dynamic shared memory, by its 32-bit addresses.
#pragma once

#include "cuda/ptx.cuh"

namespace jaxggml::cuda {

JAXGGML_FN uint32_t shared_start() {
  extern __shared__ __align__(1024) uint8_t dynamic_shared[];
  return ptx::shared_address(dynamic_shared);
}

template <class T>
JAXGGML_FN T& shared_at(uint32_t address) {
  return *static_cast<T*>(__cvta_shared_to_generic(address));
}

}  // namespace jaxggml::cuda
