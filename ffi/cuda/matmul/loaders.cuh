// The warps that fill the rings: one fetches panels, and the others weights.
#pragma once

#include "cuda/matmul/schedule.cuh"

namespace jaxggml::cuda {

inline constexpr int kWeightLoaderThreads = 32 * (kLoaderWarps - 1);

JAXGGML_FN uint32_t panel_fillers(const MatmulPass& pass) { return pass.bulk_copies ? 1 : 32; }

JAXGGML_FN uint32_t weight_fillers(const MatmulPass& pass) {
  return pass.weight_copies == WeightCopies::kByBoxes ? 1 : kWeightLoaderThreads;
}

// A tile's panels are stored just as shared memory holds them, so each slot is a plain copy.
template <int kStagePanels, int kSlotPanels>
JAXGGML_FN void load_panels(const MatmulPass& pass, Ring ring, uint32_t shared) {
  if (pass.bulk_copies && !ptx::elect_one()) return;
  const uint32_t bytes = pass.panel_ring.slot_bytes;
  for_each_item(pass, [&](const Item& item) {
    const uint64_t first_panel =
        uint64_t{item.token_tile} * pass.panels.per_tile + item.first_stage * kStagePanels;
    const uint8_t* from = pass.panels.data + first_panel * (bytes / kSlotPanels);
    ptx::wait_for_previous_kernel();
#pragma unroll 1
    for (uint32_t left = item.stages * (kStagePanels / kSlotPanels); left > 0; --left) {
      const uint32_t to = shared + ring.offset();
      ring.wait_until_free();
      if (pass.bulk_copies) {
        ptx::expect_bytes(ring.full(), bytes);
        const uint32_t half = cluster_rank(pass) * (bytes / 2);
        if (pass.cluster == 2) {
          ptx::bulk_copy_to_pair(to + half, from + half, bytes / 2, ring.full());
        } else {
          ptx::bulk_copy(to, from, bytes, ring.full(), ptx::cache_policy(/*read_once=*/false));
        }
      } else {
#pragma unroll 4
        for (uint32_t i = threadIdx.x % 32 * 16; i < bytes; i += 32 * 16) {
          ptx::copy_16(to + i, from + i);
        }
        ptx::arrive_after_copies(ring.full());
      }
      ring.advance();
      from += bytes;
    }
  });
  // The other block of a cluster still arrives at these barriers, so they must outlive its reads.
  for (uint32_t i = 0; i < pass.panel_ring.slots; ++i, ring.advance()) ring.wait_until_free();
}

// Either way of fetching weights moves aligned 16-byte chunks, so a row keeps its misalignment in
// its slot. Past a row's end there are zeros, which decode to finite values in every format.

// The copy engine's way, for rows whose size is a multiple of 16.
template <int kStageBytes>
JAXGGML_FN void load_weight_boxes(const MatmulPass& pass, Ring ring, uint32_t shared) {
  if (!ptx::elect_one()) return;
  const uint32_t half_bytes = kTileRows / 2 * pass.row_pitch;
  const uint64_t policy = ptx::cache_policy(pass.read_once);
  for_each_item(pass, [&](const Item& item) {
    const uint32_t row = item.matrix * pass.product.up.rows + item.first_row;
    const uint32_t second_row = pass.product.gate.data ? row : row + kTileRows / 2;
#pragma unroll 1
    for (uint32_t stage = item.first_stage; stage < item.first_stage + item.stages; ++stage) {
      const uint32_t to = shared + ring.offset(), word = stage * kStageBytes / 16 * 4;
      ring.wait_until_free();
      ptx::expect_bytes(ring.full(), 2 * half_bytes);
      ptx::box_copy(to, &pass.boxes[0], row, word, ring.full(), policy);
      ptx::box_copy(to + half_bytes, &pass.boxes[1], second_row, word, ring.full(), policy);
      ring.advance();
    }
  });
}

// Each thread copies the same chunk of every few rows. Rows past the matrix's end are left as they
// are, since their results are dropped.
template <int kStageBytes>
JAXGGML_FN void load_weight_chunks(const MatmulPass& pass, Ring ring, uint32_t shared,
                                   uint32_t thread) {
  const Stack &up = pass.product.up, &gate = pass.product.gate;
  const uint32_t row_step = kWeightLoaderThreads / pass.row_chunks;
  const uint32_t chunk = thread % pass.row_chunks * 16, own_row = thread / pass.row_chunks;

  const auto copy_rows = [&](const uint8_t* from, int rows, uint32_t to, int bytes_left) {
#pragma unroll 2
    for (int row = own_row; row < rows; row += row_step) {
      const uint8_t* start = from + uint64_t(row) * uint32_t(up.row_bytes);
      const int shift = chunk - reinterpret_cast<uintptr_t>(start) % 16;
      ptx::copy_16(to + row * pass.row_pitch, start + shift, max(0, min(16, bytes_left - shift)));
    }
  };

  for_each_item(pass, [&](const Item& item) {
    const int tile_rows = gate.data ? kTileRows / 2 : kTileRows;
    const int rows = own_row < row_step ? min(tile_rows, up.rows - int(item.first_row)) : 0;
    const uint64_t first = up.row(item.matrix, item.first_row) - up.data;
#pragma unroll 1
    for (uint32_t stage = item.first_stage; stage < item.first_stage + item.stages; ++stage) {
      const uint32_t to = shared + ring.offset() + chunk, done = stage * kStageBytes;
      ring.wait_until_free();
      copy_rows(up.data + first + done, rows, to, up.row_bytes - done);
      if (gate.data) {
        copy_rows(gate.data + first + done, rows, to + tile_rows * pass.row_pitch,
                  up.row_bytes - done);
      }
      ptx::arrive_after_copies(ring.full());
      ring.advance();
    }
  });
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
}

}  // namespace jaxggml::cuda
