// Brings the tokens' activations into the form that the dot products read. A warp takes
// kStagedColumns at a time, eight to a lane.
//
// With a norm it stages the activations times the gains. The rest of the norm is one factor, which
// waits for the sums.
#pragma once

#include "cuda/floats.cuh"
#include "cuda/matvec/pass.h"
#include "cuda/ptx.cuh"
#include "cuda/scan.cuh"
#include "lanes/lanes.h"

namespace jaxggml::cuda {

// The jobs of one thread block.
struct Batch {
  uint32_t first, count;
};

// Unlike fmaxf, it gives NaN if either is, so that a NaN reaches the result.
JAXGGML_FN float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// By a whole warp. Four neighbouring lanes make up a run.
JAXGGML_FN void round_span(const Eight& x, RoundedSpan& span) {
  const auto larger = [&](int i) { return max_or_nan(fabsf(x[i]), fabsf(x[i + 1])); };
  const float own = max_or_nan(max_or_nan(larger(0), larger(2)), max_or_nan(larger(4), larger(6)));
  const float peak =
      across_lanes<1, 4>(max_or_nan(own, bits_as<float>(kSmallestPeakBits)), max_or_nan);
  const float scale = peak * (1.0f / 127), inverse = __fdividef(1, scale);

  const auto code = [&](int i) { return bits_as<uint32_t>(fmaf(x[i], inverse, kRoundingBias)); };
  const auto pair = [&](int i) { return permute(code(i), code(i + 1), 0x40); };
  const uint2 codes = {permute(pair(0), pair(2), 0x5410), permute(pair(4), pair(6), 0x5410)};
  const float half_sum =
      sum_of_lanes<1, 2>(__dp4a(int(codes.x), 0x01010101, __dp4a(int(codes.y), 0x01010101, 0)));
  const float sum = sum_of_lanes<2, 4>(half_sum);

  // Each of the four stores one of the run's terms, in the order of the struct.
  const uint32_t lane = threadIdx.x % 32, which = lane % 4;
  reinterpret_cast<uint2*>(span.codes)[lane] = codes;
  float* terms = reinterpret_cast<float*>(&span) + offsetof(RoundedSpan, scales) / sizeof(float);
  terms[8 * which + lane / 4] = which == 0 ? scale : which == 3 ? sum : half_sum;
}

// Where float32 activations have a column. A vector after each span keeps lanes on different banks.
JAXGGML_FN uint32_t float_offset(uint32_t column, uint32_t span_log2) {
  return 4 * column + 16 * (column >> span_log2);
}

// Loads eight values at a time as they lie in memory, where 16-bit ones fill only the first vector.
class RawEights {
 public:
  JAXGGML_FN RawEights(InputFloats from, uint64_t first)
      : bytes_(bytes_of(from.type)), first_(static_cast<const char*>(from.data) + first * bytes_) {}

  // Leaves `to` alone unless the values exist. From plain C++, the compiler would branch, and wait
  // for each load before it starts the next.
  JAXGGML_FN void load(Eight& to, uint32_t column, bool exists) const {
    float* v = to.values;
    asm volatile(
        "{ .reg .pred low, high; setp.ne.u32 low, %9, 0; setp.ne.and.u32 high, %10, 2, low;\n"
        "  @low ld.global.v4.f32 {%0, %1, %2, %3}, [%8];\n"
        "  @high ld.global.v4.f32 {%4, %5, %6, %7}, [%8 + 16]; }"
        : "+f"(v[0]), "+f"(v[1]), "+f"(v[2]), "+f"(v[3]), "+f"(v[4]), "+f"(v[5]), "+f"(v[6]),
          "+f"(v[7])
        : "l"(first_ + uint64_t{column} * bytes_), "r"(uint32_t{exists}), "r"(bytes_));
  }

  template <int kCount>
  JAXGGML_FN static void widen(Eight (&eights)[kCount], FloatType type) {
    visit_float_type(type, [&]<class T>(T) {
#pragma unroll
      for (Eight& eight : eights) {
        Values<T, 8> stored;
        memcpy(&stored, &eight, sizeof stored);
#pragma unroll
        for (int i = 0; i < 8; ++i) eight.values[i] = stored[i];
      }
    });
  }

 private:
  const uint32_t bytes_;  // Of a value.
  const char* const first_;
};

// Loads that are issued after the weights' wait microseconds behind them. So the `request`s, which
// come first if they can, ask for kRounds of columns at once, or two with a norm.
template <int kTokens, int kRounds>
class Stager {
  static constexpr int kNormRounds = std::min(kRounds, 2);

 public:
  JAXGGML_FN Stager(const MatvecPass& pass, Batch batch, uint32_t warp, uint32_t warps,
                    uint32_t columns)
      : pass_(pass),
        count_(batch.count),
        first_(uint64_t{pass.product.input_of(batch.first)} * uint32_t(pass.product.up.columns) +
               pass.first_column),
        from_(pass.product.x, first_),
        end_(columns),
        step_(warps * kStagedColumns),
        start_(warp * kStagedColumns) {}

  JAXGGML_FN void request_gains() {
    if (!has_norm() || !has_columns()) return;
    const RawEights from(pass_.product.norm.gain, 0);
#pragma unroll
    for (int round = 0; round < kNormRounds; ++round)
      from.load(gains_[round], column_of(round), column_of(round) < end_);
  }

  JAXGGML_FN void request_activations() {
    if (!has_columns()) return;
#pragma unroll
    for (uint32_t i = 0; i < kRounds * kTokens; ++i) {
      const uint32_t round = i / kTokens, token = i % kTokens;
      from_.load(x_[i], token * pass_.product.up.columns + column_of(round),
                 takes(round) && token < count_ && column_of(round) < end_);
    }
  }

  JAXGGML_FN void stage_requested(uint8_t* staged) {
    RawEights::widen(x_, pass_.product.x.type);
    if (has_norm()) {
      RawEights::widen(gains_, pass_.product.norm.gain.type);
#pragma unroll
      for (int round = 0; round < kNormRounds; ++round) {
        if (start_ + round * step_ >= end_) break;
        apply_gains<kTokens>(x_ + round * kTokens, gains_[round], column_of(round), staged);
      }
    }
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      if (!takes(round) || start_ + round * step_ >= end_) break;
      store(x_ + round * kTokens, round, staged);
    }
  }

  JAXGGML_FN void finish(uint8_t* staged) {
    while (has_columns()) {
      stage_requested(staged);
      if (start_ + rounds() * step_ >= end_) [[likely]]
        break;
      start_ += rounds() * step_;
#pragma unroll
      for (Eight& x : x_) x = {};
      request_activations(), request_gains();
    }
    if (pass_.product.up.columns % 8) [[unlikely]]
      stage_singly(staged);
  }

 private:
  JAXGGML_FN bool has_columns() const { return start_ < end_; }
  JAXGGML_FN bool has_norm() const { return pass_.has_norm; }
  JAXGGML_FN uint32_t rounds() const { return has_norm() ? kNormRounds : kRounds; }
  JAXGGML_FN bool takes(int round) const { return round < kNormRounds || !has_norm(); }

  JAXGGML_FN uint32_t column_of(int round) const {
    return start_ + round * step_ + threadIdx.x % 32 * 8;
  }

  // Only floats have rows that are not whole eights, and their batches have one token.
  JAXGGML_FN void stage_singly(uint8_t* staged) {
    const Product& product = pass_.product;
#pragma unroll 1
    for (; start_ < pass_.columns; start_ += step_) {
      const auto read = [&](InputFloats from, uint64_t first) {
        Eight eight{};
        from.specialize([&](InputFloats known) {
#pragma unroll
          for (int i = 0; i < 8; ++i) {
            if (column_of(0) + i < pass_.columns) eight.values[i] = known[first + column_of(0) + i];
          }
        });
        return eight;
      };
      Eight x = read(product.x, first_);
      if (has_norm()) apply_gains<1>(&x, read(product.norm.gain, 0), column_of(0), staged);
      store_floats(x, column_of(0), staged);
    }
  }

  // The squares go by their columns, so their sum is the same with any number of warps.
  template <int kCount>
  JAXGGML_FN void apply_gains(Eight* x, const Eight& gains, uint32_t column,
                              uint8_t* staged) const {
#pragma unroll
    for (uint32_t token = 0; token < kCount; ++token) {
      float own = 0;
#pragma unroll
      for (int i = 0; i < 8; ++i)
        own = fmaf(x[token][i], x[token][i], own), x[token].values[i] *= gains[i];
      auto* squares =
          reinterpret_cast<float*>(staged + token * pass_.token_bytes + pass_.squares_offset);
      if (token < count_) squares[column / 8] = own;
    }
  }

  JAXGGML_FN void store(const Eight* x, int round, uint8_t* staged) const {
    if (!pass_.is_rounded) return store_floats(x[0], column_of(round), staged);
#pragma unroll
    for (int token = 0; token < kTokens; ++token) {
      auto* spans = reinterpret_cast<RoundedSpan*>(staged + token * pass_.token_bytes);
      round_span(x[token], spans[(start_ + round * step_) / kStagedColumns]);
    }
  }

  JAXGGML_FN void store_floats(const Eight& x, uint32_t column, uint8_t* staged) const {
    *reinterpret_cast<Eight*>(staged + float_offset(column, pass_.span_log2)) = x;
  }

  const MatvecPass& pass_;
  const uint32_t count_;
  const uint64_t first_;
  const RawEights from_;
  const uint32_t end_;  // Of the columns that load as vectors.
  const uint32_t step_;
  uint32_t start_;  // The warp's first column in the next round.
  Eight x_[kRounds * kTokens] = {}, gains_[kNormRounds] = {};
};

}  // namespace jaxggml::cuda
