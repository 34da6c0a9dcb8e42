// Runs the NEON kernels beside the baseline ones, which the suite holds to the references.
#include <cmath>
#include <cstdio>
#include <random>
#include <vector>

#include "core/glu.h"
#include "cpu/kernels.h"
#include "cpu/processor.h"
#include "formats/list.h"

namespace jaxggml::cpu {
namespace {

constexpr int kRows = 29, kTokens = 11;  // Both end in part of a tile.

std::mt19937 generator;

std::vector<float> normal(size_t count) {
  std::vector<float> values(count);
  for (float& value : values) value = std::normal_distribution<float>()(generator);
  return values;
}

// Random bytes, drawn again until each block's values are finite and moderate.
template <class F>
std::vector<uint8_t> random_blocks(int blocks) {
  std::vector<uint8_t> bytes(blocks * F::kBytes);
  const DecodeKernel decode = kBaselineKernels.of_format(F::kId).decode;
  for (uint8_t* block = bytes.data(); block < bytes.data() + bytes.size();) {
    for (int i = 0; i < F::kBytes; ++i) block[i] = generator();
    float values[F::kValues], squares = 0;
    decode(block, F::kValues, values);
    for (const float value : values) squares += value * value;
    if (squares > 1e-2f && squares < 1e6f * F::kValues) block += F::kBytes;
  }
  return bytes;
}

// Whether `compute(kernels)` gives the same on both paths, within a normalized squared error.
bool agree(const char* what, int type, double limit, auto compute) {
  const std::vector<float> ours = compute(kNeonKernels), expected = compute(kBaselineKernels);
  double error = 0, norm = 0;
  for (size_t i = 0; i < ours.size(); ++i) {
    error += std::pow(ours[i] - expected[i], 2), norm += std::pow(expected[i], 2);
  }
  if (norm > 0 && error <= limit * norm) return true;
  std::printf("%s differs by %g for type %d\n", what, error / norm, type);
  return false;
}

template <class Activation>
std::vector<float> multiply(auto kernel, const Band& band, const std::vector<Activation>& x) {
  const Activation* tokens[kTokens];
  for (int t = 0; t < kTokens; ++t) tokens[t] = &x[t * x.size() / kTokens];
  BandSums sums[kTokens] = {};
  kernel(band, tokens, kTokens, sums);
  std::vector<float> results;
  for (const BandSums& token : sums) results.insert(results.end(), token, token + kRows);
  return results;
}

template <class F>
bool check_format() {
  // Several panels and, where the blocks allow it, part of a span.
  const int columns = 768 + (F::kValues < kSpanValues ? 3 * F::kValues : 0);
  const std::vector<uint8_t> bytes = random_blocks<F>(kRows * columns / F::kValues);
  const Band band{bytes.data(), columns / F::kValues * F::kBytes, columns, kRows};
  const std::vector<float> x = normal(kTokens * columns);

  bool in_floats = agree("decode", F::kId, 0, [&](const Kernels& kernels) {
    std::vector<float> values(kRows * columns);
    kernels.of_format(F::kId).decode(bytes.data(), values.size(), values.data());
    return values;
  });
  in_floats &= agree("multiply_float_panels", F::kId, 1e-10, [&](const Kernels& kernels) {
    const auto kernel = [&](const Band& band, auto... rest) {
      kernels.multiply_float_panels(band, kernels.of_format(F::kId).decode, nullptr, rest...);
    };
    return multiply(kernel, band, x);
  });
  if (!Blocked<F>) {
    return in_floats & agree("dot_floats", F::kId, 1e-10, [&](const Kernels& kernels) {
             return multiply(kernels.of_format(F::kId).dot_floats, band, x);
           });
  }
  const auto rounded_agrees = [&](const char* what, auto kernel) {
    return agree(what, F::kId, 1e-8, [&](const Kernels& kernels) {
      const int spans = ceil_div(columns, kSpanValues);
      std::vector<RoundedSpan> rounded(kTokens * spans);
      for (int t = 0; t < kTokens; ++t)
        kernels.round(&x[t * columns], columns, &rounded[t * spans]);
      return multiply(kernels.of_format(F::kId).*kernel, band, rounded);
    });
  };
  return in_floats & rounded_agrees("dot_rounded", &FormatKernels::dot_rounded) &
         rounded_agrees("multiply_panels", &FormatKernels::multiply_panels);
}

bool check_glu() {
  const std::vector<float> inputs = normal(2 * kBandRows);
  return agree("glu", 0, 1e-10, [&](const Kernels& kernels) {
    BandSums both[2];
    memcpy(both, inputs.data(), sizeof both);
    kernels.glu(Glu{}, both[0], both[1]);
    return std::vector<float>(both[1], both[1] + kBandRows);
  });
}

}  // namespace
}  // namespace jaxggml::cpu

int main() {
  using namespace jaxggml;
  if (!cpu::has_neon_dot_products()) return std::puts("this processor has no dot products"), 1;
  int formats = 0, failures = !cpu::check_glu();
  for (int type = 0; type < 256; ++type) {
    formats += visit_format(type, [&]<class F>(F) { failures += !cpu::check_format<F>(); });
  }
  std::printf("%d formats, %d failures\n", formats, failures);
  return failures > 0;
}
