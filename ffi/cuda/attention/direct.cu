// The tiled kernel that reads the cache itself, for latent attention and for ragged tokens. Four
// warps fill a ring buffer, and each of the other eight multiplies 16 rows by its slots. As in the
// streaming kernel, a thread block takes an equal part of all sequences' steps.
#include "cuda/attention/direct_loaders.cuh"
#include "cuda/attention/tiled_engines.cuh"
#include "cuda/attention/tiled_rows.cuh"

namespace jaxggml::cuda {
namespace {

template <class Engine>
JAXGGML_FN void run_direct(const DirectPass& pass) {
  const uint32_t warp = ptx::uniform(threadIdx.x / 32);
  Ring ring(pass.ring, shared_start() + pass.barriers);
  if (threadIdx.x == 0) {
    ring.init(kLoaderThreads, kRowWarps * (Engine::kWarpgroups ? 1 : 32));
    ptx::publish_barriers();
  }
  __syncthreads();
  // Otherwise the lengths and the page table can be read ahead, here and in the merge kernel.
  if (pass.start == Start::kEarly) ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  const auto for_each_work = [&](auto run) JAXGGML_INLINE {
    SequencePool(pass, blockIdx.z)
        .for_each_split(blockIdx.y, [&](const Split& split) JAXGGML_INLINE {
          run(TileWork(pass, split, Engine::kRows));
        });
  };

  if (warp >= kRowWarps) {
    if constexpr (Engine::kWarpgroups) ptx::shrink_registers<56>();
    for_each_work([&](const TileWork& work) JAXGGML_INLINE {
      if constexpr (Engine::kKeyFactors == Factors::kBfloat) {
        if (pass.unpacks) return UnpackingLoader<Engine>(pass, work).run(ring);
      }
      CopyingLoader<Engine>(pass, work).run(ring);
    });
    ptx::wait_for_previous_kernel();  // Even without any work.
    // A thread's copies must not outlive it.
    ptx::commit_copies();
    ptx::wait_for_copies<0>();
  } else {
    if constexpr (Engine::kWarpgroups) ptx::grow_registers<224>();
    for_each_work([&](const TileWork& work) JAXGGML_INLINE {
      RowPair<Engine> rows(pass, work, warp);
      rows.stage_queries();
      rows.attend(ring, pass.ring.slots);
      rows.store();
    });
  }
}

template <class Engine>
__global__ void __launch_bounds__(kTiledThreads, 1)
    attend_directly(const __grid_constant__ DirectPass pass) {
  if constexpr (Engine::kAvailable) {
    run_direct<Engine>(pass);
  } else {
    __trap();  // The host never chooses what the card lacks.
  }
}

template <class Engine>
struct Kernel {
  static const void* function() { return reinterpret_cast<const void*>(attend_directly<Engine>); }
};

}  // namespace

TiledKernel direct_kernel(uint32_t shape, Factors both, bool wgmma) {
  return choose_tiled_kernel<Kernel, Feed::kDirect>(shape, both, wgmma);
}

}  // namespace jaxggml::cuda
