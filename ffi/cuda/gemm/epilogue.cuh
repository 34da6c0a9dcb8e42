// Turns a warp's sums into results: 16 tokens, by kGroups groups of each half.
#pragma once

#include "cuda/fast_glu.cuh"
#include "cuda/gemm/tile.cuh"
#include "cuda/ptx.cuh"
#include "cuda/registers.cuh"

namespace jaxggml::cuda {

template <int kGroups>
class GemmEpilogue {
 public:
  using Sums = GroupSums<float>[2 * kGroups];

  // Starts loading the scales, so construct it before computing the sums. `row` is within the tile.
  // Without a gate, the second half's groups follow the first's.
  JAXGGML_FN GemmEpilogue(const GemmPass& pass, const GemmTile& tile, uint32_t first_token,
                          uint32_t row)
      : part_(tile.part),
        matrix_(tile.matrix),
        row_(part_.first_row + tile.row + row + part_.order.row_of(threadIdx.x, 0)) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t token = token_of(tile, first_token, i), slot = tile.first_slot + token;
      const int32_t to = part_.destinations ? part_.destinations[slot] : tile.first_job + token;
      destinations_[i] = first_token + threadIdx.x % 32 / 4 + 8 * i < tile.tokens ? to : -1;
      token_scales_[i] = pass.panels.token_scales[slot];
      const Scale& scale = part_.stack(i).scale;
      half_scales_[i] = has_row_scales(scale) ? 1 : scale.of_row(matrix_, loaded_row(i * kGroups));
    }
  }

  // All thread blocks reach their epilogues together, and would then wait for memory.
  JAXGGML_FN void prefetch_residual() const {
    const InputFloats residual = part_.product.residual.values;
#pragma unroll 1
    for (int group = threadIdx.x % 4 * 2; residual.data && group < 2 * kGroups; group += 8) {
#pragma unroll
      for (int token = 0; token < 2; ++token) {
        if (exists(token, group)) ptx::prefetch_line(residual.from(index_of(token, group)).data);
      }
    }
  }

  JAXGGML_FN void apply_scales_and_biases(Sums& sums) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Stack& stack = part_.stack(half);
#pragma unroll
      for (int i = 0; i < kGroups; ++i)
        sums[half * kGroups + i].each(
            [&](float& sum, int token, int) { sum *= token_scales_[token] * half_scales_[half]; });
      if (has_row_scales(stack.scale))
        by_row(sums, half, {stack.scale.at(matrix_, 0)},
               [](float& sum, float factor) { sum *= factor; });
      if (stack.bias.data)
        by_row(sums, half, stack.bias.from(int64_t{matrix_} * stack.pitch_rows),
               [](float& sum, float bias) { sum += bias; });
    }
  }

  JAXGGML_FN void store(Sums& sums) const {
    if (is_gated()) {
      apply_glu(flat(sums + kGroups), flat(sums));
      store_groups<kGroups>(sums);
    } else {
      store_groups<2 * kGroups>(sums);
    }
  }

 private:
  JAXGGML_FN static bool has_row_scales(const Scale& scale) {
    return scale.data && scale.row_shift == 0;
  }
  JAXGGML_FN bool is_gated() const { return !part_.second_half; }
  JAXGGML_FN uint32_t rows() const { return part_.product.up.rows; }

  JAXGGML_FN uint32_t row_of(int group) const { return row_ + part_.order.row_of(0, group); }

  // For scales and biases. Past the last row it is a valid one, so no branch separates the loads.
  JAXGGML_FN uint32_t loaded_row(int group) const {
    return min(is_gated() ? row_of(group % kGroups) : row_of(group), rows() - 4);
  }
  JAXGGML_FN bool exists(int token, int group) const {
    return destinations_[token] >= 0 && row_of(group) < rows();
  }
  JAXGGML_FN uint64_t index_of(int token, int group) const {
    return uint64_t{uint32_t(destinations_[token])} * rows() + row_of(group);
  }

  // Calls `change(sum, value)` for each sum of a half, with its row's value.
  JAXGGML_FN void by_row(Sums& sums, int half, InputFloats values, auto change) const {
    values.specialize([&](InputFloats known) JAXGGML_INLINE {
#pragma unroll
      for (int group = half * kGroups; group < (half + 1) * kGroups; ++group) {
        const Four own = load_floats<4>(known, loaded_row(group));
        sums[group].each([&](float& sum, int, int row) { change(sum, own[row]); });
      }
    });
  }

  JAXGGML_FN void apply_glu(const float* gates, float* ups) const {
    const Glu& glu = part_.product.glu;
    if (!FastGlu::suits(glu)) [[unlikely]]
      return glu.apply<8 * kGroups>(gates, ups);
    const FastGlu unit(glu);
#pragma unroll
    for (int i = 0; i < 8 * kGroups; ++i) ups[i] = unit(gates[i], ups[i]);
  }

  template <int kCount>
  JAXGGML_FN void store_groups(Sums& sums) const {
    const Residual& residual = part_.product.residual;
    if (residual.values.data) {
      residual.values.specialize([&](InputFloats known) JAXGGML_INLINE {
#pragma unroll
        for (int i = 0; i < 2 * kCount; ++i) {
          const int token = i / kCount, group = i % kCount;
          const Four old = load_floats<4>(known, exists(token, group) ? index_of(token, group) : 0);
#pragma unroll
          for (int j = 0; j < 4; ++j)
            sums[group].at(token, j) = old[j] + residual.factor * sums[group].at(token, j);
        }
      });
    }
    visit_float_type(part_.product.out.type, [&]<class T>(T) JAXGGML_INLINE {
      constexpr int kValues = 16 / sizeof(T);
#pragma unroll
      for (int token = 0; token < 2; ++token) {
        T* const out = static_cast<T*>(part_.product.out.data) + index_of(token, 0);
        const int left = destinations_[token] >= 0 ? rows() - row_ : 0;
#pragma unroll
        for (int group = 0; group < kCount; group += kValues / 4) {
          Values<T, kValues> results;
#pragma unroll
          for (int i = 0; i < kValues; ++i)
            results.values[i] = T(sums[group + i / 4].at(token, i % 4));
          if (group * int{kGroupRows} < left)
            *reinterpret_cast<Values<T, kValues>*>(out + group * kGroupRows) = results;
        }
      }
    });
  }

  const GemmPart& part_;
  const uint32_t matrix_;
  const uint32_t row_;  // The thread's first.
  int32_t destinations_[2];
  float token_scales_[2], half_scales_[2];
};

}  // namespace jaxggml::cuda
