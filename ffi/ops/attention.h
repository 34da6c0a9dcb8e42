// The problems of flash_attn and rope_store.
#pragma once

#include "core/rope_store.h"
#include "steps/flash_attn.h"
#include "steps/rope_store.h"

namespace jaxggml {

AttentionSize size_of(const FlashAttnStep& step);
Attention problem_of(const FlashAttnStep& step);
RopeStore problem_of(const RopeStoreStep& step);

}  // namespace jaxggml
