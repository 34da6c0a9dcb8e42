// Chooses the delta net's kernels, and lays out their workspace.
#include "cuda/delta_net/pass.h"

namespace jaxggml::cuda {
namespace {

// About as many tokens as can be stepped through while the two kernels for chunks start and end.
constexpr uint32_t kShortestChunked = 32;

// An upper bound, since the lengths are known only on the device.
uint32_t chunks_of(const DeltaNet& net) {
  const TokenLayout& layout = net.layout;
  const bool fits = net.k.columns <= kChunkKeyColumns && (net.k.columns | net.v.columns) % 8 == 0;
  if (net.exact || !fits || layout.row.count < kShortestChunked) return 0;
  if (!layout.is_ragged) return layout.sequences * ceil_div(layout.row.count, kChunkTokens);
  return layout.count / kChunkTokens + std::min(layout.sequences, layout.count / kShortestChunked);
}

size_t key_bytes(const DeltaNet& net) {
  return size_t{chunks_of(net)} * net.key_heads.count * sizeof(KeyHeadChunk);
}

}  // namespace

size_t delta_net_workspace(const DeltaNet& net) {
  return key_bytes(net) + size_t{chunks_of(net)} * net.heads * sizeof(ValueHeadChunk);
}

void delta_net(const DeltaNet& net, Workspace workspace, const Queue& queue) {
  if (net.k.columns > kMostDeltaKeyColumns || net.v.columns % 4) {
    throw std::invalid_argument("the kernels do not take heads of this size");
  }
  require_aligned({net.q.x.data, net.state, net.out.data, workspace.data});
  require_workspace(workspace.bytes >= delta_net_workspace(net));
  const TokenLayout& layout = net.layout;
  const uint32_t chunks = chunks_of(net);
  const DeltaPass pass{net,
                       chunks ? kShortestChunked : UINT32_MAX,
                       chunks,
                       ceil_div(layout.row.count, kChunkTokens),
                       reinterpret_cast<KeyHeadChunk*>(workspace.data),
                       reinterpret_cast<ValueHeadChunk*>(workspace.data + key_bytes(net)),
                       {},
                       queue.start};
  const bool all_are_long = chunks && !layout.is_ragged && !layout.lengths.data;
  if (!all_are_long) step_tokens(pass, queue);
  if (!chunks) return;
  require_aligned({net.k.x.data, net.v.x.data, net.q.norm.gain.data, net.k.norm.gain.data});
  prepare_chunks(pass, all_are_long ? queue : queue.then(Start::kEarly));
  scan_chunks(pass, Card::current(queue.path), queue.then(Start::kEarly));
}

}  // namespace jaxggml::cuda
