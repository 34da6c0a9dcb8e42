// The problem of flash_attn.
#pragma once

#include "core/attention.h"
#include "steps/flash_attn.h"

namespace jaxggml {

AttentionSize size_of(const FlashAttnStep& step);
Attention problem_of(const FlashAttnStep& step);

}  // namespace jaxggml
