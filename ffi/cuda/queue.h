// Where an operation's kernels go, and how they may overlap those around them.
//
// A kernel that starts early keeps two rules. It writes nothing until it has waited for the one
// before it, and it does wait, so that its own end implies the end of all earlier ones.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace jaxggml::cuda {

enum class Path { kAmpere, kHopper };

enum class Start : uint8_t {
  kInTurn,     // Once the kernel before has ended.
  kEarly,      // While it runs, but without reading any operand until it has ended.
  kReadAhead,  // Earlier kernels write only activations, so all else may be read meanwhile.
};

struct Queue {
  cudaStream_t stream;
  Path path;  // One that the card has.
  Start start = Start::kInTurn;

  bool early() const { return start != Start::kInTurn; }

  // For a later kernel of the same operation.
  Queue then(Start later) const {
    return {stream, path, path == Path::kHopper ? later : Start::kInTurn};
  }
};

}  // namespace jaxggml::cuda
