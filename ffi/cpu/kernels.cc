// Compiled once per instruction set. It uses no library templates, whose copies the linker would
// merge across instruction sets.
#include "cpu/kernels.h"

#include "cpu/attention_kernel.h"
#include "cpu/conv_kernel.h"
#include "cpu/delta_net_kernel.h"
#include "cpu/dot_kernel.h"
#include "cpu/float_math.h"
#include "cpu/float_panel_kernel.h"
#include "cpu/glu_kernel.h"
#include "cpu/panel_kernel.h"
#include "cpu/rope_kernel.h"
#include "cpu/round_kernel.h"
#include "cpu/soft_max_kernel.h"
#include "cpu/spans.h"
#include "formats/list.h"
#include "formats/types/f32.h"
#include "search/kernels.h"

namespace jaxggml::cpu {
namespace {

template <Blocked F>
JAXGGML_FN void for_each_run(const uint8_t* row, int64_t columns, auto visit) {
  for (int64_t block = 0; block < columns / F::kValues; ++block) {
    JAXGGML_UNROLL_RUNS
    for (int run = 0; run < F::kRuns; ++run) {
      visit(run_at<F>(row + block * F::kBytes, run), block * F::kRuns + run);
    }
  }
}

template <Blocked F>
__attribute__((flatten)) void decode_blocks(const uint8_t* row, int64_t columns, float* values) {
  for_each_run<F>(row, columns, [&](const Run& run, int64_t index) {
    int8_t codes[kRunValues];
    memcpy(codes, &run.codes, sizeof codes);
    for (int group = 0; group < kRunValues / F::kGroup; ++group) {
      const float scale = run.scale[group], min = run.min[group];
      for (int i = group * F::kGroup; i < (group + 1) * F::kGroup; ++i) {
        const float value = scale * (codes[i] - F::kZero);
        values[index * kRunValues + i] = F::kHasMin ? value - min : value;
      }
    }
  });
}

template <class F>
JAXGGML_FN float load_value(const uint8_t* row, int64_t i) {
  return F::value(load<typename F::Storage>(row + i * F::kBytes), 0);
}

template <class F>
JAXGGML_FN Floats load_values(const uint8_t* bytes) {
  if constexpr (requires { F::values(bytes); }) {
    return F::values(bytes);
  } else {
    Floats values;
    for (int i = 0; i < kWidth; ++i) values[i] = load_value<F>(bytes, i);
    return values;
  }
}

template <class F>
void decode_floats(const uint8_t* row, int64_t columns, float* __restrict values) {
  int64_t i = 0;
  if constexpr (requires { F::values(row); }) {
    for (; i + kWidth <= columns; i += kWidth) store(values + i, F::values(row + i * F::kBytes));
  }
  for (; i < columns; ++i) values[i] = load_value<F>(row, i);
}

template <class F, int kTokens>
__attribute__((flatten)) void dot_floats_tile(const uint8_t* row, int64_t columns,
                                              const float* const* x, float* sums) {
  constexpr int kChains = 2, kStep = kWidth * kChains;
  Floats partial[kTokens][kChains] = {};
  const auto step = [&](const uint8_t* weights, auto activations) {
    JAXGGML_UNROLL
    for (int c = 0; c < kChains; ++c) {
      const Floats values = load_values<F>(weights + kWidth * c * F::kBytes);
      JAXGGML_UNROLL
      for (int t = 0; t < kTokens; ++t)
        partial[t][c] += values * load<Floats>(activations(t) + kWidth * c);
    }
  };
  const int64_t whole = columns / kStep * kStep;
  for (int64_t i = 0; i < whole; i += kStep) {
    stream_ahead(row + i * F::kBytes);
    step(row + i * F::kBytes, [&](int t) { return x[t] + i; });
  }
  if (const int64_t left = columns - whole) {
    // The last step reads copies that are padded with zeros.
    uint8_t weights[kStep * F::kBytes] = {};
    float activations[kTokens][kStep] = {};
    memcpy(weights, row + whole * F::kBytes, left * F::kBytes);
    for (int t = 0; t < kTokens; ++t) memcpy(activations[t], x[t] + whole, left * sizeof(float));
    step(weights, [&](int t) { return activations[t]; });
  }
  JAXGGML_UNROLL
  for (int t = 0; t < kTokens; ++t) sums[t] = total(partial[t][0] + partial[t][1]);
}

template <class F>
void dot_floats(const Band& band, const float* const* x, int tokens, BandSums* sums) {
  dot_rows<dot_floats_tile<F, kTokenTile>, dot_floats_tile<F, 1>>(band, x, tokens, sums);
}

FormatKernels of_format(int32_t type) {
  FormatKernels kernels;
  visit_format(type, [&]<class F>(F) {
    if constexpr (Blocked<F>) {
      kernels.decode = decode_blocks<F>;
      kernels.dot_rounded = dot_rounded<F>;
      kernels.multiply_panels = multiply_panels<F>;
    } else {
      kernels.decode = decode_floats<F>;
      kernels.dot_floats = dot_floats<F>;
    }
  });
  return kernels;
}

}  // namespace

const Kernels JAXGGML_KERNELS = {.of_format = of_format,
                                 .round = round_to_spans,
                                 .dot_decoded = dot_floats<F32>,
                                 .multiply_float_panels = multiply_float_panels,
                                 .glu = apply_glu,
                                 .attend = attend_block,
                                 .soft_max = soft_max_row,
                                 .rope = rope_token,
                                 .convolve = convolve_channels,
                                 .delta_net = delta_net_head,
                                 .search_of_format = search::kernels_of};

}  // namespace jaxggml::cpu
