// The main kernel of attention's backward pass. Four warps stream the steps into a ring buffer, and
// each of the others sums the gradients of 16 rows. Tiles of keys and of queries share the launch,
// so the short ones of the second kind fill the gaps that the long ones of the first leave.
#include "cuda/attention/backward/rows.cuh"

namespace jaxggml::cuda {
namespace {

constexpr uint32_t kLoaderThreads = 128;

// As large as the registers allow and, for `mma`, the 99 KiB of the smallest cards.
template <bool kUsesWgmma, uint32_t kHeadColumns>
struct BackwardShape {
  static constexpr bool kWgmma = kUsesWgmma;
  static constexpr uint32_t kColumns = kHeadColumns;
  static constexpr uint32_t kWarps = kWgmma || kColumns <= 128 ? 8 : 4, kRows = 16 * kWarps;
  static constexpr uint32_t kThreads = 32 * kWarps + kLoaderThreads;
  static constexpr bool kJoinsKeysAndValues = kColumns <= (kWgmma ? 128 : 64);

  static constexpr uint32_t step(bool of_queries) {
    if (!kWgmma) return kColumns <= 128 ? 32 : 16;
    return kColumns > 128 ? 32 : of_queries ? 128 : 64;
  }
};

// With `wgmma`, one thread hands the copies to the TMA. Otherwise all the loaders make them.
template <class Shape>
struct Loader {
  uint32_t barrier;

  JAXGGML_FN void begin(uint32_t bytes) const {
    if constexpr (Shape::kWgmma) ptx::expect_bytes(barrier, bytes);
  }

  JAXGGML_FN void copy(uint32_t to, const void* from, uint32_t bytes) const {
    if constexpr (Shape::kWgmma) {
      ptx::bulk_copy(to, from, bytes, barrier, ptx::cache_policy(/*read_once=*/false));
    } else {
      for (uint32_t i = threadIdx.x % kLoaderThreads * 16; i < bytes; i += 16 * kLoaderThreads) {
        ptx::copy_16(to + i, static_cast<const uint8_t*>(from) + i);
      }
    }
  }

  JAXGGML_FN void copy_rows(uint32_t to, const PackedSide& side, uint64_t first_row, uint32_t row,
                            uint32_t rows) const {
    constexpr uint32_t kPanels = Shape::kColumns / kPanelColumns;
#pragma unroll 1
    for (uint32_t i = 0; i < 2 * kPanels; ++i, to += rows * kPanelRowBytes) {
      copy(to, side.at(i / kPanels, first_row, i % kPanels, row), rows * kPanelRowBytes);
    }
  }

  JAXGGML_FN void end() const {
    if constexpr (!Shape::kWgmma) ptx::arrive_after_copies(barrier);
  }
};

JAXGGML_FN uint32_t tile_barrier(const BackwardPass& pass) {
  return shared_start() + pass.barriers + kRingBarrierBytes;
}

JAXGGML_FN Ring ring_of(const BackwardPass& pass, bool of_queries) {
  return {of_queries ? pass.query_ring : pass.key_ring, shared_start() + pass.barriers};
}

template <class Shape, bool kOfQueries>
JAXGGML_FN void load(const BackwardPass& pass, uint32_t index) {
  constexpr uint32_t kStep = Shape::step(kOfQueries), kRowBytes = 4 * Shape::kColumns;
  const BackwardTile<kOfQueries, Shape::kRows, kStep> tile(pass, index);
  const PackedSide &own = tile.own(pass), &other = tile.other(pass);
  const Loader<Shape> once{tile_barrier(pass)};
  once.begin(Shape::kRows * kRowBytes);
  once.copy_rows(shared_start(), own, own.first_row(tile.sequence, tile.head), tile.first,
                 Shape::kRows);
  once.end();

  Ring ring = ring_of(pass, kOfQueries);
  const auto load_step = [&](const BackwardStep& step) JAXGGML_INLINE {
    const uint64_t first_row = other.first_row(step.sequence, step.head);
    const Loader<Shape> loader{ring.full()};
    ring.wait_until_free();
    loader.begin(kStep * (kRowBytes + (kOfQueries ? 0 : 8)));
    loader.copy_rows(shared_start() + ring.offset(), other, first_row, step.first, kStep);
    if constexpr (!kOfQueries) {
      const uint32_t to = shared_start() + pass.statistics + ring.slot() * 8 * kStep;
      loader.copy(to, pass.bases + first_row + step.first, 4 * kStep);
      loader.copy(to + 4 * kStep, pass.deltas + first_row + step.first, 4 * kStep);
    }
    loader.end();
    ring.advance();
  };
  tile.for_each_step(pass, [](const auto&) {}, load_step);
  // A thread's copies must not outlive it.
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
}

template <class Shape, Role kRole>
JAXGGML_FN void sum(const BackwardPass& pass, uint32_t index, uint32_t warp) {
  using Rows = BackwardRows<Shape, kRole>;
  const typename Rows::Tile tile(pass, index);
  Rows rows(pass, tile, warp);
  Ring ring = ring_of(pass, Rows::kOfQueries);
  ptx::wait_for_barrier(tile_barrier(pass), 0);
  tile.for_each_step(
      pass, [&](const auto& sight) JAXGGML_INLINE { rows.enter(sight); },
      [&](const BackwardStep& step) JAXGGML_INLINE {
        rows.add(step, ring);
        __syncwarp();
        if (threadIdx.x % 32 == 0) ptx::arrive(ring.free());
        ring.advance();
      });
  rows.store();
}

template <class Shape>
JAXGGML_FN void run_backward(const BackwardPass& pass) {
  const uint32_t warp = ptx::uniform(threadIdx.x / 32);
  const uint32_t all_key_blocks = (Shape::kJoinsKeysAndValues ? 1 : 2) * pass.key_blocks;
  const bool of_queries = blockIdx.x >= all_key_blocks;
  const uint32_t index = of_queries ? blockIdx.x - all_key_blocks : blockIdx.x % pass.key_blocks;
  if (warp == Shape::kWarps && ptx::elect_one()) {
    constexpr uint32_t kFillers = Shape::kWgmma ? 1 : kLoaderThreads;
    ring_of(pass, of_queries).init(kFillers, Shape::kWarps);
    ptx::init_barrier(tile_barrier(pass), kFillers);
    ptx::publish_barriers();
  }
  __syncthreads();

  if (warp >= Shape::kWarps) {
    if constexpr (Shape::kWgmma) {
      ptx::shrink_registers<24>();
      if (warp > Shape::kWarps || !ptx::elect_one()) return;
    }
    of_queries ? load<Shape, true>(pass, index) : load<Shape, false>(pass, index);
  } else {
    if constexpr (Shape::kWgmma) ptx::grow_registers<240>();
    if (of_queries) {
      sum<Shape, Role::kQueries>(pass, index, warp);
    } else if constexpr (Shape::kJoinsKeysAndValues) {
      sum<Shape, Role::kKeysAndValues>(pass, index, warp);
    } else if (blockIdx.x < pass.key_blocks) {
      sum<Shape, Role::kKeys>(pass, index, warp);
    } else {
      sum<Shape, Role::kValues>(pass, index, warp);
    }
  }
}

template <class Shape>
__global__ void __launch_bounds__(Shape::kThreads, 1)
    attend_backward(const __grid_constant__ BackwardPass pass) {
  if constexpr (TileProducts<Shape::kWgmma>::kAvailable) {
    run_backward<Shape>(pass);
  } else {
    __trap();  // The host never chooses what the card lacks.
  }
}

template <class Shape>
BackwardKernel kernel_of() {
  return {.function = reinterpret_cast<const void*>(attend_backward<Shape>),
          .threads = Shape::kThreads,
          .tile_rows = Shape::kRows,
          .query_step = Shape::step(true),
          .key_step = Shape::step(false),
          .key_rounds = Shape::kJoinsKeysAndValues ? 1 : 2};
}

template <uint32_t kColumns>
BackwardKernel kernel_of(bool wgmma) {
  return wgmma ? kernel_of<BackwardShape<true, kColumns>>()
               : kernel_of<BackwardShape<false, kColumns>>();
}

}  // namespace

BackwardKernel backward_kernel(uint32_t columns, bool wgmma) {
  if (columns == 64) return kernel_of<64>(wgmma);
  return columns == 128 ? kernel_of<128>(wgmma) : kernel_of<kMostBackwardColumns>(wgmma);
}

}  // namespace jaxggml::cuda
