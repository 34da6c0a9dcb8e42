#include "cuda/attention/attend.h"

#include <stdexcept>

namespace jaxggml::cuda {

size_t attention_workspace(const AttentionSize&, bool) { return 0; }

void attend(const Attention&, Workspace, Path, cudaStream_t) {
  throw std::invalid_argument("flash_attn has no CUDA kernel");
}

}  // namespace jaxggml::cuda
