// Compiled once per instruction set. It uses no library templates, whose copies the linker would
// merge across instruction sets.
#include "cpu/kernels.h"

#include "cpu/attention_kernel.h"
#include "cpu/float_math.h"
#include "cpu/soft_max_kernel.h"
#include "formats/list.h"
#include "formats/types/f32.h"
#include "search/kernels.h"

#ifdef JAXGGML_AVX2
#define JAXGGML_UNROLL_RUNS JAXGGML_UNROLL
#else
#define JAXGGML_UNROLL_RUNS _Pragma("GCC unroll 1")  // Its loops are long enough as they are.
#endif

namespace jaxggml::cpu {
namespace {

// A run's scale or min, for each of its partial sums.
template <class F>
JAXGGML_FN Floats per_partial_sum(const float (&groups)[2]) {
  return by_halves(groups[0], groups[F::kGroup == 16]);
}

template <Blocked F>
JAXGGML_FN void for_each_run(const uint8_t* row, int64_t columns, auto visit) {
  for (int64_t block = 0; block < columns / F::kValues; ++block) {
    JAXGGML_UNROLL_RUNS
    for (int run = 0; run < F::kRuns; ++run) {
      visit(F::decode(Block{{row + block * F::kBytes, F::grid()}}, run), block * F::kRuns + run);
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

template <Blocked F, int kTokens>
__attribute__((flatten, noinline)) void dot_rounded_tile(const uint8_t* row, int64_t columns,
                                                         const RoundedRun* const* x, float* sums) {
  // Two sets of sums, so that a run does not wait for two dependent additions.
  Floats products[kTokens] = {}, offsets[kTokens] = {};
  for_each_run<F>(row, columns, [&](const Run& run, int64_t index) {
    const Floats scale = per_partial_sum<F>(run.scale);
    JAXGGML_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      const RoundedRun& rounded = x[t][index];
      const Ints dots = partial_dots<F::kSigned>(run.codes, rounded.codes);
      products[t] += scale * (rounded.scale * __builtin_convertvector(dots, Floats));
      static_assert(!F::kHasMin || !F::kZero);
      if (F::kHasMin) offsets[t] += per_partial_sum<F>(run.min) * load<Floats>(rounded.sums);
      if (F::kZero) offsets[t] += scale * load<Floats>(rounded.sums);
    }
  });
  for (int t = 0; t < kTokens; ++t) {
    sums[t] = total(products[t] - static_cast<float>(F::kZero ? F::kZero : 1) * offsets[t]);
  }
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
  for (int64_t i = 0; i < whole; i += kStep)
    step(row + i * F::kBytes, [&](int t) { return x[t] + i; });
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

// A token's sum takes the same steps in a full tile as alone, so its bits are the same.
template <auto kFullTile, auto kSingle, class Activation>
void dot(const uint8_t* row, int64_t columns, const Activation* const* x, int tokens, float* sums) {
  if (tokens == kTokenTile) return kFullTile(row, columns, x, sums);
  for (int t = 0; t < tokens; ++t) kSingle(row, columns, x + t, sums + t);
}

template <class F>
constexpr DotKernel<float> kDotFloats = dot<dot_floats_tile<F, kTokenTile>, dot_floats_tile<F, 1>>;

void round_to_runs(const float* x, int64_t columns, RoundedRun* runs) {
  for (; columns > 0; columns -= kRunValues, x += kRunValues, ++runs) {
    // Compared as integers, a NaN is the largest magnitude, so it reaches the result.
    int32_t peak = kSmallestPeakBits;
    for (int i = 0; i < kRunValues; ++i) {
      const int32_t magnitude = bits_as<int32_t>(x[i]) & 0x7FFFFFFF;
      peak = magnitude > peak ? magnitude : peak;
    }
    const float inverse = 127 / bits_as<float>(peak);
    runs->scale = bits_as<float>(peak) / 127;
    for (int i = 0; i < kRunValues; ++i) {
      runs->codes[i] = static_cast<int8_t>(bits_as<uint32_t>(x[i] * inverse + kRoundingBias));
    }
    for (int i = 0; i < kWidth; ++i) {
      int sum = 0;
      for (int j = 0; j < kRunValues / kWidth; ++j) sum += runs->codes[i * kRunValues / kWidth + j];
      runs->sums[i] = runs->scale * sum;
    }
  }
}

FormatKernels of_format(int32_t type) {
  FormatKernels kernels;
  visit_format(type, [&]<class F>(F) {
    if constexpr (Blocked<F>) {
      kernels.decode = decode_blocks<F>;
      kernels.dot_rounded = dot<dot_rounded_tile<F, kTokenTile>, dot_rounded_tile<F, 1>>;
    } else {
      kernels.decode = decode_floats<F>;
      kernels.dot_floats = kDotFloats<F>;
    }
  });
  return kernels;
}

}  // namespace

const Kernels JAXGGML_KERNELS = {of_format,    round_to_runs, kDotFloats<F32>,
                                 attend_block, soft_max_row,  search::kernels_of};

}  // namespace jaxggml::cpu
