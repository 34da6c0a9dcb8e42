// The two ways for a direct kernel's loader warps to bring a split's steps from the cache to the
// ring. Every loader thread arrives once at each step's barrier.
#pragma once

#include "cuda/attention/runs.cuh"
#include "cuda/attention/tile_work.cuh"
#include "cuda/ring.cuh"

namespace jaxggml::cuda {

// Tells the consumers that this thread's writes to the slot are done.
template <class Engine>
JAXGGML_FN void hand_over(const Ring& ring) {
  if constexpr (Engine::kWarpgroups) ptx::fence_bulk_copies();
  ptx::arrive(ring.full());
}

// For a cache that has the type which the tensor cores multiply. On Hopper, the TMA copies the
// steps that all rows see whole. Otherwise eight threads copy each position, and each takes one
// position of every run.
template <class Engine>
class CopyingLoader {
 public:
  JAXGGML_FN CopyingLoader(const DirectPass& pass, const TileWork& work)
      : pass_(pass),
        work_(work),
        owner_(pass.owner_of(work.split.sequence)),
        warp_(ptx::uniform(threadIdx.x % kLoaderThreads / 32)) {}

  // Each lane looks up the cell of one run, a batch of 32 runs ahead, so that no step waits for it.
  JAXGGML_FN void run(Ring& ring) const {
    const Extent plain = pass_.mask || pass_.bias.data ? Extent{} : work_.seen_by_all;
    uint32_t position = work_.steps.first * Engine::kStep + threadIdx.x % 32 * kPackStep;
    int32_t page = pass_.pages.page_of(owner_, position), cells = 0;
    ptx::wait_for_previous_kernel();
#pragma unroll 1
    for (uint32_t step = work_.steps.first, lane = 0; step < work_.steps.end; ++step) {
      if (lane == 0) {
        cells = pass_.pages.cell_in(page, position);
        page = pass_.pages.page_of(owner_, position += 32 * kPackStep);
      }
      const auto cell_of = [&](uint32_t run) { return __shfl_sync(~0u, cells, lane + run); };
      const int32_t start = step * Engine::kStep;
      const bool is_plain = start >= plain.first && start + Engine::kStep <= plain.end;
      if (Engine::kWarpgroups && is_plain) {
        copy_boxes(ring, cell_of(warp_ % kRuns));
      } else {
        copy_chunks(ring, start, cell_of, is_plain);
      }
      ring.advance();
      lane = (lane + kRuns) % 32;
    }
  }

 private:
  static constexpr int kRuns = Engine::kStep / kPackStep;
  static constexpr uint32_t kRunBytes = kPackStep * kPanelRowBytes;

  JAXGGML_FN static int32_t own_row() { return threadIdx.x % kLoaderThreads / 8; }
  JAXGGML_FN static uint32_t own_chunk() { return threadIdx.x % 8; }

  // The warps divide the runs among them, and then each run's panels.
  JAXGGML_FN void copy_boxes(const Ring& ring, int32_t cell) const {
    constexpr uint32_t kKeyPanels = Engine::kKeyColumns / kPanelColumns;
    constexpr uint32_t kPanels =
        kKeyPanels + (Engine::kLatent ? 0 : Engine::kValueColumns / kPanelColumns);
    constexpr uint32_t kSharers = kPackWarps / kRuns;
    const uint32_t first = kSharers > 1 ? warp_ / kRuns : 0;
    const uint32_t rows = shared_start() + ring.offset() + warp_ % kRuns * kRunBytes;
    // A box that lies before the cache is filled with zeros.
    const int32_t corner = cell == Pages::kNoCell ? -int32_t{kPackStep} : cell;
    const uint64_t policy = ptx::cache_policy(/*read_once=*/false);
    ring.wait_until_free();
    if (!ptx::elect_one()) return ptx::arrive(ring.full());
    ptx::expect_bytes(ring.full(), ceil_div(kPanels - first, kSharers) * kRunBytes);
#pragma unroll
    for (uint32_t i = 0; i < kPanels; i += kSharers) {
      const uint32_t panel = first + i;
      const bool has_keys = Engine::kLatent || panel < kKeyPanels;
      if (panel >= kPanels) break;
      ptx::box_copy(rows + panel * Engine::kPanelBytes,
                    has_keys ? &pass_.key_boxes : &pass_.value_boxes, corner, work_.head,
                    (has_keys ? panel : panel - kKeyPanels) * kPanelRowBytes / 4, ring.full(),
                    policy);
    }
  }

  // What no row sees becomes zeros. What only some see must be scrubbed, which takes a wait.
  JAXGGML_FN void copy_chunks(const Ring& ring, int32_t start, auto cell_of, bool is_plain) const {
    ring.wait_until_free();
    const uint32_t own =
        shared_start() + ring.offset() + Engine::Keys::offset_of(own_row(), own_chunk());
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const int32_t first = cell_of(run);
      const bool is_seen = work_.seen_by_any.has(start + run * kPackStep + own_row());
      const int32_t cell = is_seen && first != Pages::kNoCell ? first + own_row() : Pages::kNoCell;
      const uint32_t keys = own + run * kRunBytes;
      copy<Engine::kKeyColumns>(keys, pass_.k, cell);
      if (!Engine::kLatent)
        copy<Engine::kValueColumns>(keys + Engine::kValuesInSlot, pass_.v, cell);
    }
    if (is_plain) return ptx::arrive_after_copies(ring.full());
    ptx::commit_copies();
    ptx::wait_for_copies<0>();
#pragma unroll 1
    for (int run = 0; run < kRuns; ++run) scrub_position(own + run * kRunBytes);
    hand_over<Engine>(ring);
  }

  template <int kColumns>
  JAXGGML_FN void copy(uint32_t to, const Stack& cache, int32_t cell) const {
    const uint8_t* row = cache.row(max(cell, 0), work_.head);
    const uint32_t row_bytes = cell == Pages::kNoCell ? 0 : cache.row_bytes;
#pragma unroll
    for (int panel = 0; panel < kColumns / kPanelColumns; ++panel) {
      const uint32_t at = panel * kPanelRowBytes + 16 * own_chunk();
      ptx::copy_16(to + panel * Engine::kPanelBytes, at < row_bytes ? row + at : row,
                   at < row_bytes ? 16 : 0);
    }
  }

  // As RunReader::write does it. `key` is this thread's chunk of the first panel.
  JAXGGML_FN static void scrub_position(uint32_t key) {
    const auto for_each_chunk = [&](auto visit) {
#pragma unroll
      for (int panel = 0; panel < Engine::kValueColumns / kPanelColumns; ++panel) {
        visit(shared_at<uint4>(key + Engine::kValuesInSlot + panel * Engine::kPanelBytes));
      }
    };
    FinitenessCheck check(exponents_of(Engine::kValueFactors));
    for_each_chunk([&](uint4 x) { check.add(x); });
    if (!(__ballot_sync(~0u, check.has_failed()) >> (threadIdx.x & 24) & 0xFF)) return;
    for_each_chunk([](uint4& x) { x = {}; });
    // Even a latent key's last panel holds no values.
    shared_at<uint32_t>(key + (Engine::kKeyColumns / kPanelColumns - 1) * Engine::kPanelBytes) =
        kTwoNans;
  }

  const DirectPass& pass_;
  const TileWork& work_;
  const uint32_t owner_, warp_;
};

// For any other cache. The warps take the runs in turn, and each fetches its next one as soon as it
// has unpacked the last.
template <class Engine>
class UnpackingLoader {
 public:
  JAXGGML_FN UnpackingLoader(const DirectPass& pass, const TileWork& work)
      : pass_(pass), work_(work), warp_(ptx::uniform(threadIdx.x % kLoaderThreads / 32)) {}

  JAXGGML_FN void run(Ring& ring) const {
    constexpr uint32_t kStride = kPackWarps * kPackStep;
    const uint32_t owner = pass_.owner_of(work_.split.sequence),
                   end = work_.steps.end * Engine::kStep;
    uint32_t position = work_.steps.first * Engine::kStep + warp_ * kPackStep;
    int32_t cell = pass_.pages.cell_of(owner, position);
    ptx::wait_for_previous_kernel();
#pragma unroll 1
    for (int part = 0; part < kParts && position < end; ++part) reader_of(part, cell).fetch();
#pragma unroll 1
    for (uint32_t step = work_.steps.first; step < work_.steps.end; ++step) {
      ring.wait_until_free();
      if (position / Engine::kStep == step) {
        const int32_t next_page = pass_.pages.page_of(owner, position + kStride);
        const uint32_t rows =
            shared_start() + ring.offset() + position % Engine::kStep * kPanelRowBytes;
        position += kStride;
        reader_of(0, cell).wait();
        uint32_t spoilt = 0;
#pragma unroll 1
        for (int part = 0; part < kParts; ++part) {
          write(part, cell, rows, spoilt);
          if (position < end) reader_of(part, pass_.pages.cell_in(next_page, position)).fetch();
        }
        cell = pass_.pages.cell_in(next_page, position);
      }
      hand_over<Engine>(ring);
      ring.advance();
    }
  }

 private:
  // The values and then the keys, or just the latents.
  static constexpr int kParts = Engine::kLatent ? 1 : 2;

  JAXGGML_FN static bool has_keys(int part) { return part == kParts - 1; }

  JAXGGML_FN RunReader reader_of(int part, int32_t cell) const {
    return {has_keys(part) ? pass_.k : pass_.v,
            has_keys(part) ? pass_.area.k : pass_.area.v,
            pass_.area,
            shared_start() + pass_.areas + warp_ * pass_.area.bytes,
            cell,
            work_.head};
  }

  JAXGGML_FN void write(int part, int32_t cell, uint32_t rows, uint32_t& spoilt) const {
    constexpr uint32_t kValuePanels = Engine::kValueColumns / kPanelColumns;
    const uint32_t panels = has_keys(part) ? Engine::kKeyColumns / kPanelColumns : kValuePanels;
    const uint32_t first = rows + (has_keys(part) ? 0 : Engine::kValuesInSlot);
    reader_of(part, cell).write(panels, part == 0 ? kValuePanels : 0, spoilt, [&](uint32_t panel) {
      return &shared_at<uint4>(first + panel * Engine::kPanelBytes);
    });
  }

  const DirectPass& pass_;
  const TileWork& work_;
  const uint32_t warp_;
};

}  // namespace jaxggml::cuda
