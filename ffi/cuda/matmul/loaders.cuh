// The tiled kernel's producer warps. The first ones fetch weights, and the others fetch panels.
#pragma once

#include "cuda/matmul/schedule.cuh"

namespace jaxggml::cuda {

// A warp copies only so fast, so without the TMA the panels get two of the loaders.
JAXGGML_FN uint32_t weight_loader_threads(const MatmulPass& pass) {
  return 32 * (kLoaderWarps - (pass.bulk_copies ? 1 : 2));
}

JAXGGML_FN uint32_t panel_fillers(const MatmulPass& pass) { return pass.bulk_copies ? 1 : 64; }

template <class Shape>
JAXGGML_FN uint32_t weight_fillers(const MatmulPass& pass) {
  return pass.box_copies ? 1 + Shape::Operand::kHasTileScales : weight_loader_threads(pass);
}

static __device__ const float kNoTileScale = 1;

template <class Shape>
class TileScaleCopier {
 public:
  JAXGGML_FN TileScaleCopier(const MatmulPass& pass, const Item& item) {
    const Product& product = pass.product;
    const uint32_t row = min(item.first_row, pass.matrix_rows - 1);
#pragma unroll
    for (int half = 0; half < 2 && Shape::Operand::kHasTileScales; ++half) {
      const Scale& scale = half && product.gate.data ? product.gate.scale : product.up.scale;
      tiles_[half] = scale.columns > 1 ? scale.at(item.matrix, row) : &kNoTileScale;
      last_[half] = scale.columns - 1;
    }
  }

  JAXGGML_FN void copy(uint32_t stage, uint32_t to) const {
    constexpr int kTiles = Shape::kStageValues >> kScaleTileLog2;
#pragma unroll
    for (int i = 0; i < 4 && Shape::Operand::kHasTileScales; ++i) {
      if (i % 2 < kTiles) {
        ptx::copy_4(to + 4 * i, tiles_[i / 2] + min(kTiles * stage + i % 2, last_[i / 2]));
      }
    }
  }

 private:
  const float* tiles_[2];
  uint32_t last_[2];
};

// A tile's panels are stored just as shared memory holds them, so each slot is a plain copy.
template <class Shape>
JAXGGML_FN void load_panels(const MatmulPass& pass, Ring ring, uint32_t shared) {
  if (pass.bulk_copies && !ptx::elect_one()) return;
  for_each_item(pass, [&](const Item& item) {
    const uint32_t bytes = Shape::kSlotPanels * item.tokens * kPanelBytes;
    const uint8_t* from = pass.panels.at(item, item.first_stage * Shape::kStagePanels);
    ptx::wait_for_previous_kernel();
#pragma unroll 1
    for (uint32_t left = item.stages * (Shape::kStagePanels / Shape::kSlotPanels); left > 0;
         --left) {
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
        for (uint32_t i = threadIdx.x % 64 * 16; i < bytes; i += 64 * 16) {
          ptx::copy_16(to + i, from + i);
        }
        ptx::arrive_after_copies(ring.full());
      }
      ring.advance();
      from += bytes;
    }
  });
  // The other block of a cluster still arrives at these barriers, so they must outlive its reads.
  for (uint32_t i = 0; i < pass.shared.panels.slots; ++i, ring.advance()) ring.wait_until_free();
}

// Either way of fetching weights moves aligned 16-byte chunks, so a row keeps its misalignment in
// its slot. Past a row's end there are zeros, which decode to finite values in every format.

// The TMA's way, for rows whose size is a multiple of 16.
template <class Shape>
JAXGGML_FN void load_weight_boxes(const MatmulPass& pass, Ring ring, uint32_t shared) {
  if (!ptx::elect_one()) return;
  const uint32_t box_bytes = pass.box_rows * pass.shared.row_pitch;
  const uint32_t pair_rows = pass.product.gate.data ? pass.box_rows : 2 * pass.box_rows;
  const uint64_t policy = ptx::cache_policy(pass.read_once);
  Ring oldest = ring;
  uint32_t in_flight = 0;
  for_each_item(pass, [&](const Item& item) {
    const TileScaleCopier<Shape> scales(pass, item);
    const uint32_t first_row = item.matrix * pass.product.up.pitch_rows + item.first_row;
#pragma unroll 1
    for (uint32_t stage = item.first_stage; stage < item.first_stage + item.stages; ++stage) {
      if (in_flight < pass.stages_in_flight) {
        ++in_flight;
      } else {
        oldest.wait_until_full();
        oldest.advance();
      }
      ring.wait_until_free();
      ptx::expect_bytes(ring.full(), kTileRows * pass.shared.row_pitch);
      uint32_t to = shared + ring.offset();
      const uint32_t word = stage * Shape::kStageBytes / 16 * 4;
#pragma unroll 1
      for (uint32_t row = first_row; row < first_row + pass.tile_rows;
           row += pair_rows, to += 2 * box_bytes) {
        ptx::box_copy(to, &pass.boxes[0], row, word, ring.full(), policy);
        ptx::box_copy(to + box_bytes, &pass.boxes[1], row + pair_rows - pass.box_rows, word,
                      ring.full(), policy);
      }
      if constexpr (Shape::Operand::kHasTileScales) {
        scales.copy(stage, shared + tile_scales_offset(pass, ring));
        ptx::arrive_after_copies(ring.full());
      }
      ring.advance();
    }
  });
}

// Rows that lie 16 apart are aligned alike, so a task is one chunk of each such row. Rows past the
// matrix's end are left as they are, since their results are dropped.
template <class Shape>
JAXGGML_FN void load_weight_chunks(const MatmulPass& pass, Ring ring, uint32_t shared,
                                   uint32_t thread) {
  const Stack &up = pass.product.up, &gate = pass.product.gate;
  const uint32_t row_bytes = up.row_bytes;
  for_each_item(pass, [&](const Item& item) {
    const uint64_t first_byte = up.row(item.matrix, item.first_row) - up.data;
    const TileScaleCopier<Shape> scales(pass, item);
    const int rows = pass.matrix_rows - item.first_row;
#pragma unroll 1
    for (uint32_t stage = item.first_stage; stage < item.first_stage + item.stages; ++stage) {
      const uint32_t slot = shared + ring.offset(), done = stage * Shape::kStageBytes;
      ring.wait_until_free();
#pragma unroll 1
      for (uint32_t task = thread; task < 16 * pass.shared.row_chunks.count;
           task += weight_loader_threads(pass)) {
        const auto [row, chunk] = pass.shared.row_chunks.divmod(task);
        const uint64_t start = first_byte + uint64_t{row} * row_bytes + done;
        const int shift = 16 * chunk - start % 16;
        const uint32_t bytes = max(0, min(16, int(row_bytes - done) - shift));
        const uint32_t to = slot + row * pass.shared.row_pitch + 16 * chunk;
        const uint32_t skipped = pass.tile_rows - kTileRows / 2;
        const uint8_t* const halves[] = {
            up.data + start + shift,
            (gate.data ? gate.data : up.data) + start + shift + uint64_t{skipped} * row_bytes};
        const auto for_each_row = [&](auto copy) {
#pragma unroll
          for (uint32_t i = 0; i < kTileRows; i += 16) {
            const uint32_t half = i / (kTileRows / 2), in_half = i % (kTileRows / 2);
            copy(to + i * pass.shared.row_pitch, halves[half] + uint64_t{in_half} * row_bytes,
                 row + half * skipped + in_half);
          }
        };
        // A copy that may be partial takes four times the instructions.
        if (bytes == 16 && rows >= int(pass.tile_rows)) [[likely]] {
          for_each_row([](uint32_t to, const uint8_t* from, int) { ptx::copy_16(to, from); });
        } else {
          for_each_row([&](uint32_t to, const uint8_t* from, int row) {
            if (row < rows) ptx::copy_16(to, from, bytes);
          });
        }
      }
      if (thread == 0) scales.copy(stage, shared + tile_scales_offset(pass, ring));
      ptx::arrive_after_copies(ring.full());
      ring.advance();
    }
  });
}

}  // namespace jaxggml::cuda
