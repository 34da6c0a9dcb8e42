// The stream that an operation's kernels are launched on, and how they may overlap earlier kernels.
//
// The overlap is CUDA's programmatic dependent launch, which needs sm_90. Names in this code call
// it starting "early". A kernel that is launched this way keeps two rules. It writes nothing until
// it has waited for the previous kernel (ptx::wait_for_previous_kernel). And it always does wait,
// so that its own end implies the end of all earlier kernels.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace jaxggml::cuda {

enum class Path { kAmpere, kHopper };

enum class Start : uint8_t {
  kInTurn,     // An ordinary launch: it starts once the previous kernel has ended.
  kEarly,      // A dependent launch that reads no operand until the previous kernel has ended.
  kReadAhead,  // A dependent launch that may read all but the activations before it waits, since
               // earlier kernels write only those.
};

struct Queue {
  cudaStream_t stream;
  Path path;  // One that the GPU supports.
  Start start = Start::kInTurn;

  bool early() const { return start != Start::kInTurn; }

  // The queue for a later kernel of the same operation.
  Queue then(Start later) const {
    return {stream, path, path == Path::kHopper ? later : Start::kInTurn};
  }
};

}  // namespace jaxggml::cuda
