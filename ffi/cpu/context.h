// What a step needs to run on the CPU.
#pragma once

#include "cpu/kernels.h"
#include "cpu/workers.h"

namespace jaxggml::cpu {

struct Context {
  const Kernels& kernels;
  Workers workers;

  void start(const auto& steps) const { run(steps, *this); }
};

}  // namespace jaxggml::cpu
