// flash_attn on CPU.
#pragma once

#include "core/attention.h"
#include "cpu/kernels.h"
#include "cpu/workers.h"

namespace jaxggml::cpu {

void attend(const Attention& attention, const Kernels& kernels, const Workers& workers);

}  // namespace jaxggml::cpu
