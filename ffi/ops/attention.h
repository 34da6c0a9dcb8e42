// The problem of flash_attn, which its backward pass shares.
#pragma once

#include "core/attention.h"
#include "steps/flash_attn.h"
#include "steps/flash_attn_backward.h"

namespace jaxggml {

AttentionSize size_of(const FlashAttnStep& step);
AttentionSize size_of(const FlashAttnBackwardStep& step);
Attention problem_of(const FlashAttnStep& step);
Attention problem_of(const FlashAttnBackwardStep& step);

}  // namespace jaxggml
