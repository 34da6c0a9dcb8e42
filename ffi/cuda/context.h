// What a step needs to be enqueued on CUDA.
#pragma once

#include "core/problems.h"
#include "cuda/neighbours.h"
#include "cuda/queue.h"

namespace jaxggml::cuda {

struct Context {
  Queue queue;  // Its `start` follows from the operands that earlier steps write.
  Neighbours around;

  void start(const auto& steps) const { run(steps, *this); }
};

}  // namespace jaxggml::cuda
