// The tiled kernel for a packed cache, as in a prompt. Four warps stream the keys and values into
// two ring buffers, and each of the other eight multiplies 16 rows by them.
#include "cuda/attention/tiled_engines.cuh"
#include "cuda/attention/tiled_rows.cuh"

namespace jaxggml::cuda {
namespace {

template <class Engine>
JAXGGML_FN void load_steps(const PackedPass& pass, const TileWork& work, Ring keys, Ring values) {
  const auto load = [&](Ring& ring, const Packed& packed, uint32_t step) {
    ring.wait_until_free();
    if constexpr (Engine::kWarpgroups)
      ptx::expect_bytes(ring.full(), packed.panels * Engine::kPanelBytes);
#pragma unroll 1
    for (uint32_t panel = 0; panel < packed.panels; ++panel) {
      const uint32_t to = shared_start() + ring.offset() + panel * Engine::kPanelBytes;
      const uint8_t* from =
          pass.packed_at(packed, work.split.sequence, work.head, panel, step * Engine::kStep);
      if constexpr (Engine::kWarpgroups) {
        ptx::bulk_copy(to, from, Engine::kPanelBytes, ring.full(),
                       ptx::cache_policy(/*read_once=*/false));
      } else {
        const uint32_t own = threadIdx.x % kLoaderThreads * 16;
#pragma unroll
        for (uint32_t i = 0; i < Engine::kPanelBytes; i += 16 * kLoaderThreads) {
          ptx::copy_16(to + own + i, from + own + i);
        }
      }
    }
    if constexpr (!Engine::kWarpgroups) ptx::arrive_after_copies(ring.full());
    ring.advance();
  };
  ptx::wait_for_previous_kernel();
  // Values are needed a step later than their keys.
#pragma unroll 1
  for (uint32_t step = work.steps.first; step <= work.steps.end; ++step) {
    if (step < work.steps.end) load(keys, pass.keys, step);
    if (step > work.steps.first) load(values, pass.values, step - 1);
  }
  // A thread's copies must not outlive it.
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
}

template <class Engine>
JAXGGML_FN void run_packed(const PackedPass& pass) {
  const uint32_t warp = ptx::uniform(threadIdx.x / 32);
  const Ring keys(pass.key_ring, shared_start() + pass.barriers);
  const Ring values(pass.value_ring, shared_start() + pass.barriers + kRingBarrierBytes);
  if (warp == kRowWarps && ptx::elect_one()) {
    constexpr uint32_t kFillers = Engine::kWarpgroups ? 1 : kLoaderThreads;
    constexpr uint32_t kReaders = kRowWarps * (Engine::kWarpgroups ? 1 : 32);
    keys.init(kFillers, kReaders);
    values.init(kFillers, kReaders);
    ptx::publish_barriers();
  }
  // A thread block has at most one split, since each pool is one sequence.
  TileWork work{};
  bool has_work = false;
  SequencePool(pass, blockIdx.z).for_each_split(blockIdx.y, [&](const Split& split) {
    work = {pass, split, Engine::kRows}, has_work = true;
  });
  __syncthreads();
  ptx::let_next_kernel_start();

  if (warp >= kRowWarps) {
    if constexpr (Engine::kWarpgroups) {
      ptx::shrink_registers<40>();
      if (warp > kRowWarps || !ptx::elect_one()) return;
    }
    load_steps<Engine>(pass, work, keys, values);
  } else {
    if constexpr (Engine::kWarpgroups) ptx::grow_registers<232>();
    if (!has_work) return;
    RowPair<Engine> rows(pass, work, warp);
    rows.stage_queries();
    rows.attend(keys, values);
    rows.store();
  }
}

template <class Engine>
__global__ void __launch_bounds__(kTiledThreads, 1)
    attend_packed(const __grid_constant__ PackedPass pass) {
  if constexpr (Engine::kAvailable) {
    run_packed<Engine>(pass);
  } else {
    __trap();  // The host never chooses what the card lacks.
  }
}

template <class Engine>
struct Kernel {
  static const void* function() { return reinterpret_cast<const void*>(attend_packed<Engine>); }
};

}  // namespace

TiledKernel packed_kernel(uint32_t shape, Factors keys, bool wgmma) {
  return choose_tiled_kernel<Kernel, Feed::kPacked>(shape, keys, wgmma);
}

}  // namespace jaxggml::cuda
