// Plans and launches each of the attention kernels. attend.cc chooses among them.
#pragma once

#include <optional>

#include "cuda/attention/pass.h"

namespace jaxggml::cuda {

inline constexpr uint32_t kMostRoundSequences = 65535;  // The limit of a grid.

inline uint32_t rows_of(const AttentionSize& size) { return size.tokens * size.group(); }

// The scratch for partials, if `blocks` thread blocks run at once on `heads` heads.
size_t partials_workspace(const AttentionSize& size, uint32_t blocks, uint32_t tile_rows,
                          uint32_t heads);

// Fills in how a round's work is divided, for `blocks` thread blocks at once, and gives its grid.
dim3 divide(AttentionPass& pass, uint32_t tile_rows, uint32_t step, uint32_t blocks, bool pooled,
            Workspace partials);

void for_each_round(AttentionPass& pass, uint32_t sequences, uint32_t heads, auto run) {
  for (uint32_t sequence = 0; sequence < pass.sequences; sequence += sequences) {
    for (uint32_t head = 0; head < pass.kv_heads; head += heads) {
      pass.round = {sequence, std::min(sequence + sequences, pass.sequences), head,
                    std::min(heads, pass.kv_heads - head)};
      run();
    }
  }
}

void attend_streaming(const AttentionPass& common, Workspace workspace, const Card& card,
                      const Queue& queue);

// The place in kTiledShapes for these heads, if there is one.
std::optional<uint32_t> tiled_shape_of(const AttentionSize& size);

// The rounds of the tiled kernel for a packed cache, and the scratch that they take.
struct Packing {
  uint32_t shape;
  uint32_t positions;
  uint32_t sequences, heads;  // Of a round.
  size_t key_bytes, bytes;

  static Packing of(const AttentionSize& size, uint32_t shape);
};

// False if the card has too little shared memory.
bool attend_packed(const AttentionPass& common, const Packing& packing, Workspace workspace,
                   const Card& card, cudaStream_t stream);

// The tiled kernel that reads the cache itself, if the card has enough shared memory for it.
class DirectLaunch {
 public:
  static std::optional<DirectLaunch> plan(const Attention& attention, uint32_t shape,
                                          const Card& card);

  uint32_t tile_rows() const { return tile_rows_; }
  bool unpacks() const { return layout_.unpacks; }
  void run(const AttentionPass& common, Workspace partials, const Card& card,
           const Queue& queue) const;

 private:
  DirectPass layout_;
  TiledKernel kernel_;
  uint32_t tile_rows_;
  int shared_bytes_;
};

}  // namespace jaxggml::cuda
