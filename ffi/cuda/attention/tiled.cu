// The tiled attention kernel, for many queries, as in a prompt. Four warps stream the packed keys
// and values into two ring buffers, and each of the other eight multiplies 16 rows by them.
#include "cuda/attention/tiled_engines.cuh"
#include "cuda/attention/tiled_rows.cuh"

namespace jaxggml::cuda {
namespace {

constexpr uint32_t kRowWarps = kTiledRows / 16;
constexpr uint32_t kLoaderThreads = kTiledThreads - 32 * kRowWarps;

template <class Engine>
JAXGGML_FN void load_steps(const TiledPass& pass, const TileWork& work, Ring keys, Ring values) {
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
JAXGGML_FN void run_tiled(const TiledPass& pass) {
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
  const TileWork work(pass);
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
    if (!work.exists) return;
    RowPair<Engine> rows(pass, work, warp);
    rows.stage_queries();
    if (pass.adjusts_logits()) {
      rows.template attend_in_turn<true>(keys, values);
    } else if constexpr (Engine::kWarpgroups) {
      rows.attend_overlapped(keys, values);
    } else {
      rows.template attend_in_turn<false>(keys, values);
    }
    rows.store();
  }
}

template <class Engine>
__global__ void __launch_bounds__(kTiledThreads, 1)
    attend_tiles(const __grid_constant__ TiledPass pass) {
  if constexpr (Engine::kAvailable) {
    run_tiled<Engine>(pass);
  } else {
    __trap();  // The host never chooses what the card lacks.
  }
}

template <template <uint32_t, Factors> class Engine, uint32_t kShape = 0>
TiledKernel kernel_of(uint32_t shape, Factors keys) {
  if constexpr (kShape + 1 < std::size(kTiledShapes)) {
    if (shape > kShape) return kernel_of<Engine, kShape + 1>(shape, keys);
  }
  using Half = Engine<kShape, Factors::kHalf>;
  const auto function =
      keys == Factors::kHalf ? attend_tiles<Half> : attend_tiles<Engine<kShape, Factors::kBfloat>>;
  return {reinterpret_cast<const void*>(function), Half::kStep};
}

}  // namespace

TiledKernel tiled_kernel(uint32_t shape, Factors keys, bool wgmma) {
  return wgmma ? kernel_of<TiledWgmma>(shape, keys) : kernel_of<TiledMma>(shape, keys);
}

}  // namespace jaxggml::cuda
