#include "cuda/attention/areas.h"

#include <numeric>
#include <utility>

#include "cuda/tensor_map.h"
#include "formats/types/bf16.h"
#include "formats/types/f16.h"

namespace jaxggml::cuda {
namespace {

struct Way {
  Route route = Route::kUnpacked;
  Factors type = Factors::kBfloat;
};

Way way_to_tile(const Stack& cache, bool halves) {
  if (cache.columns % 16 || cache.scale.data) return {};
  if (cache.type == BF16::kId) return {Route::kInPlace, Factors::kBfloat};
  return halves && cache.type == F16::kId ? Way{Route::kInPlace, Factors::kHalf} : Way{};
}

Way way_of_streamed_keys(const Stack& keys, uint32_t step) {
  if (step != 16 || keys.columns % 128 || keys.row_bytes >= 2 * keys.columns) {
    return way_to_tile(keys, /*halves=*/true);
  }
  return {Route::kFragments, keys.row_bytes == keys.columns ? Factors::kHalf : Factors::kBfloat};
}

// Without `values`, there is no slot for them.
WarpArea lay_out(const Attention& a, Way keys, std::optional<Way> values, uint32_t step,
                 uint32_t value_bytes) {
  const uint32_t tile_columns = kUnpackedValues / step;
  uint32_t used = 0;
  const auto take = [&](uint32_t bytes) {
    return std::exchange(used, used + round_up(bytes, kSlotAlignment));
  };
  const auto slot = [&](const Stack& cache, Way way) -> CacheSlot {
    const uint32_t row_bytes = cache.row_bytes;
    const uint32_t chunks = ceil_div(row_bytes + 16 - std::gcd(row_bytes, 16u), 16u);
    const uint32_t pitch = padded_pitch(16 * chunks), sweep_chunks = std::min(chunks, 32u);
    const uint32_t sweep_rows = std::min(32 / sweep_chunks, step);
    const uint64_t position_bytes = uint64_t{row_bytes} * cache.rows;
    // The tensor cores read whole tiles, and unpacking reads a block and a word past a row.
    const uint32_t gap = way.route == Route::kInPlace ? 2 * (-cache.columns % tile_columns) : 48;
    return {.offset = take(step * pitch + gap),
            .pitch = pitch,
            .chunks = chunks,
            .sweep_chunks = sweep_chunks,
            .sweep_rows = sweep_rows,
            .sweep_pitch = sweep_rows * pitch,
            .sweep_bytes = sweep_rows * position_bytes,
            .step_bytes = step * position_bytes,
            .piece_bytes = kPieceValues * row_bytes / cache.columns,
            .format = uint32_t(std::ranges::find(kCacheTypes, cache.type) - kCacheTypes),
            .factors = take(cache.scale.data ? step * cache.scale.columns * sizeof(float) : 0),
            .route = way.route,
            .type = way.type};
  };
  const bool unpacks =
      keys.route == Route::kUnpacked || (values && values->route == Route::kUnpacked);
  return {slot(a.k, keys), values ? slot(a.v, *values) : CacheSlot{},
          take(unpacks ? step * padded_pitch(tile_columns * value_bytes) : 0), used};
}

}  // namespace

WarpArea stream_area(const Attention& a, const StreamKernel& kernel) {
  const Way keys = a.exact ? Way{} : way_of_streamed_keys(a.k, kernel.step);
  const Way values = a.exact ? Way{} : way_to_tile(a.v, /*halves=*/true);
  WarpArea area = lay_out(a, keys, values, kernel.step, kernel.value_bytes);
  // The warp's partials take it over at the end.
  area.bytes =
      std::max<uint32_t>(area.bytes, kernel.rows * partial_floats(kernel.columns) * sizeof(float));
  return area;
}

// The tiled kernel's weights are bfloat16, so its values must be too.
WarpArea pack_area(const Attention& a) {
  return lay_out(a, way_to_tile(a.k, /*halves=*/true), way_to_tile(a.v, /*halves=*/false),
                 kPackStep, 2);
}

std::optional<Factors> copied_type(const Attention& a) {
  const Way keys = way_to_tile(a.k, /*halves=*/true), values = way_to_tile(a.v, /*halves=*/true);
  const bool in_place = keys.route == Route::kInPlace && values.route == Route::kInPlace;
  return in_place && keys.type == values.type ? std::optional(keys.type) : std::nullopt;
}

WarpArea unpacking_area(const Attention& a) {
  const auto way = [](const Stack& cache) { return way_to_tile(cache, /*halves=*/false); };
  return lay_out(a, way(a.k), a.latent ? std::nullopt : std::optional(way(a.v)), kPackStep, 2);
}

bool cache_fits_boxes(const Stack& cache) {
  const int64_t position_bytes = int64_t{cache.rows} * cache.row_bytes;
  // A box has rows of at most 1,024 bytes, padding included, and signed coordinates.
  return position_bytes % 16 == 0 && cache.row_bytes <= 992 &&
         std::max<int64_t>(position_bytes, cache.count) < INT32_MAX - 1024;
}

// Other thread blocks want the neighbouring heads at about the same time, hence the promotion.
CUtensorMap cache_boxes(const Stack& cache, const CacheSlot& slot, uint32_t step) {
  const uint64_t heads = cache.row_bytes % 16 ? 1 : cache.rows;
  const BoxAxis axes[] = {{uint64_t(cache.row_bytes) * cache.rows / heads, slot.pitch},
                          {heads, 1},
                          {uint64_t(cache.count), step}};
  return tensor_map(cache.data, axes, CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
}

CUtensorMap panel_boxes(const Stack& cache) {
  const BoxAxis axes[] = {{uint64_t(cache.row_bytes), kPanelRowBytes},
                          {uint64_t(cache.rows), 1},
                          {uint64_t(cache.count), kPackStep}};
  return tensor_map(cache.data, axes, CU_TENSOR_MAP_L2_PROMOTION_L2_256B, /*swizzled=*/true);
}

}  // namespace jaxggml::cuda
