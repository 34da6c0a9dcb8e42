// flash_attn on CUDA.
#pragma once

#include "core/attention.h"
#include "cuda/operations.h"

namespace jaxggml::cuda {

size_t attention_workspace(const AttentionSize& size, bool exact);
void attend(const Attention& attention, Workspace workspace, const Queue& queue);

}  // namespace jaxggml::cuda
