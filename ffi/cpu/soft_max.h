// soft_max on CPU. It throws std::bad_alloc if its scratch does not fit.
#pragma once

#include "core/soft_max.h"
#include "cpu/kernels.h"

namespace jaxggml::cpu {

class Workers;

// A row's scratch is its length, rounded up to this many floats: whole registers and cache lines.
inline constexpr size_t kRowPadding = 16;

// Compiled once for the instruction set of each table.
template <const Kernels& kTable>
void soft_max_row(const SoftMax& problem, uint32_t row, float* scratch);

using SoftMaxRow = void (*)(const SoftMax&, uint32_t, float*);

void soft_max(const SoftMax& problem, SoftMaxRow kernel, const Workers& workers);

}  // namespace jaxggml::cpu
