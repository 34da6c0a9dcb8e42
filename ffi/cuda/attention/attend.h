// flash_attn on CUDA.
#pragma once

#include "core/attention.h"
#include "cuda/operations.h"

namespace jaxggml::cuda {

size_t attention_workspace(const AttentionSize& size, bool exact);
void attend(const Attention& attention, Workspace workspace, const Queue& queue);

// rope_store and then flash_attn, as one kernel if there is one for them. No result of either may
// share memory with an operand of the other, unless it is that operand.
void store_and_attend(const RopeStore& store, const Queue& store_queue, const Attention& attention,
                      Workspace workspace, const Queue& queue);

}  // namespace jaxggml::cuda
