// Hopper's warpgroup instructions. PTX names every register of a sum, hence the macros.
#pragma once

#include "cuda/mma_ptx.cuh"

namespace jaxggml::cuda::ptx {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
inline constexpr bool kHasWgmma = true;
#else
inline constexpr bool kHasWgmma = false;
#endif

JAXGGML_FN void begin_wgmmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
JAXGGML_FN void commit_wgmmas() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kGroupsLeft>
JAXGGML_FN void wait_for_wgmmas() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kGroupsLeft) : "memory");
}

// Warpgroups may trade registers, within what their thread block started with.

template <int kRegisters>
JAXGGML_FN void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
JAXGGML_FN void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Describes rows of 128 swizzled bytes, whose groups of eight lie 1,024 bytes apart. A transposed
// operand finds the next 128 bytes of its rows `panel_bytes` further on.
JAXGGML_FN uint64_t swizzled_rows(uint32_t rows, uint32_t panel_bytes = 0) {
  return uint64_t{1} << 62 | uint64_t{1024 / 16} << 32 | panel_bytes / 16 << 16 | rows / 16;
}

JAXGGML_FN uint64_t swizzled_rows(const void* rows) { return swizzled_rows(shared_address(rows)); }

// The same rows, so many bytes further on. No carry can leave the low word, and without one the
// compiler keeps half as many registers.
JAXGGML_FN uint64_t advanced(uint64_t rows, uint32_t bytes) {
  return rows >> 32 << 32 | (uint32_t(rows) + bytes / 16);
}

// clang-format off
#define JAXGGML_NAMES_32 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define JAXGGML_TEN(t) ",%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9"
#define JAXGGML_NAMES_48 JAXGGML_NAMES_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define JAXGGML_NAMES_64 JAXGGML_NAMES_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define JAXGGML_NAMES_80 JAXGGML_NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define JAXGGML_NAMES_96 JAXGGML_NAMES_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define JAXGGML_NAMES_128 JAXGGML_NAMES_96 ",%48,%49" JAXGGML_TEN(5) ",%60,%61,%62,%63"
#define JAXGGML_NAMES_160 JAXGGML_NAMES_128 ",%64,%65,%66,%67,%68,%69" JAXGGML_TEN(7)
#define JAXGGML_NAMES_192 JAXGGML_NAMES_160 JAXGGML_TEN(8) ",%90,%91,%92,%93,%94,%95"
#define JAXGGML_NAMES_224 JAXGGML_NAMES_192 ",%96,%97,%98,%99" JAXGGML_TEN(10) ",%110,%111"
#define JAXGGML_NAMES_256 JAXGGML_NAMES_224 ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"

// `use` is "+f" to add to the sums, or "=f" to replace them.
#define JAXGGML_FOUR(use, i) use(d[i]), use(d[i + 1]), use(d[i + 2]), use(d[i + 3])
#define JAXGGML_SIXTEEN(use, i) \
  JAXGGML_FOUR(use, i), JAXGGML_FOUR(use, i + 4), JAXGGML_FOUR(use, i + 8), JAXGGML_FOUR(use, i + 12)
#define JAXGGML_SUMS_32(use) JAXGGML_SIXTEEN(use, 0)
#define JAXGGML_SUMS_48(use) JAXGGML_SUMS_32(use), JAXGGML_FOUR(use, 16), JAXGGML_FOUR(use, 20)
#define JAXGGML_SUMS_64(use) JAXGGML_SUMS_32(use), JAXGGML_SIXTEEN(use, 16)
#define JAXGGML_SUMS_80(use) JAXGGML_SUMS_64(use), JAXGGML_FOUR(use, 32), JAXGGML_FOUR(use, 36)
#define JAXGGML_SUMS_96(use) JAXGGML_SUMS_64(use), JAXGGML_SIXTEEN(use, 32)
#define JAXGGML_SUMS_128(use) JAXGGML_SUMS_96(use), JAXGGML_SIXTEEN(use, 48)
#define JAXGGML_SUMS_160(use) JAXGGML_SUMS_128(use), JAXGGML_SIXTEEN(use, 64)
#define JAXGGML_SUMS_192(use) JAXGGML_SUMS_160(use), JAXGGML_SIXTEEN(use, 80)
#define JAXGGML_SUMS_224(use) JAXGGML_SUMS_192(use), JAXGGML_SIXTEEN(use, 96)
#define JAXGGML_SUMS_256(use) JAXGGML_SUMS_224(use), JAXGGML_SIXTEEN(use, 112)

#define JAXGGML_WGMMA(n, types, inputs, use, ...)                                                    \
  if constexpr (kTokens == n)                                                                        \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n types " {" JAXGGML_NAMES_##n "}, " inputs ";" \
                 : JAXGGML_SUMS_##n(use) : __VA_ARGS__)

// Starts d += a · b, for 64 rows in registers and kTokens rows, or columns, in shared memory.
template <Factors kFactors, int kTokens, bool kTransposed = false>
JAXGGML_FN void wgmma_registers(float* d, const uint32_t* a, uint64_t b) {
  static_assert(kTokens >= 48 && kTokens % (kTokens < 96 ? 16 : 32) == 0 && kTokens != 224);
  static_assert(kFactors != Factors::kFp8);
#define JAXGGML_HALVES(n, factors, types, inputs) \
  if constexpr (kFactors == factors) { JAXGGML_WGMMA(n, types, inputs, "+f", "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{kTransposed})); }
#define JAXGGML_REGISTERS(n, inputs)                              \
  JAXGGML_HALVES(n, Factors::kBfloat, "k16.f32.bf16.bf16", inputs) \
  JAXGGML_HALVES(n, Factors::kHalf, "k16.f32.f16.f16", inputs)
  JAXGGML_REGISTERS(48, "{%24,%25,%26,%27}, %28, 1, 1, 1, %29");
  JAXGGML_REGISTERS(64, "{%32,%33,%34,%35}, %36, 1, 1, 1, %37");
  JAXGGML_REGISTERS(80, "{%40,%41,%42,%43}, %44, 1, 1, 1, %45");
  JAXGGML_REGISTERS(96, "{%48,%49,%50,%51}, %52, 1, 1, 1, %53");
  JAXGGML_REGISTERS(128, "{%64,%65,%66,%67}, %68, 1, 1, 1, %69");
  JAXGGML_REGISTERS(160, "{%80,%81,%82,%83}, %84, 1, 1, 1, %85");
  JAXGGML_REGISTERS(192, "{%96,%97,%98,%99}, %100, 1, 1, 1, %101");
  JAXGGML_REGISTERS(256, "{%128,%129,%130,%131}, %132, 1, 1, 1, %133");
}

// Starts d = a · b or d += a · b, with both operands in shared memory.
template <Factors kFactors, int kTokens, bool kAdd>
JAXGGML_FN void wgmma_shared(float* d, uint64_t a, uint64_t b) {
  static_assert(kTokens % 32 == 0 && kTokens <= 128);
#define JAXGGML_OF_TYPES(n, factors, types, inputs, layouts)                                          \
  if constexpr (kFactors == factors && kAdd) { JAXGGML_WGMMA(n, types, inputs ", 1, 1, 1" layouts, "+f", "l"(a), "l"(b)); } \
  if constexpr (kFactors == factors && !kAdd) { JAXGGML_WGMMA(n, types, inputs ", 0, 1, 1" layouts, "=f", "l"(a), "l"(b)); }
#define JAXGGML_SHARED(n, inputs)                                                \
  JAXGGML_OF_TYPES(n, Factors::kFp8, "k32.f32.e4m3.e4m3", inputs, "")            \
  JAXGGML_OF_TYPES(n, Factors::kBfloat, "k16.f32.bf16.bf16", inputs, ", 0, 0")   \
  JAXGGML_OF_TYPES(n, Factors::kHalf, "k16.f32.f16.f16", inputs, ", 0, 0")
  JAXGGML_SHARED(32, "%16, %17");
  JAXGGML_SHARED(64, "%32, %33");
  JAXGGML_SHARED(96, "%48, %49");
  JAXGGML_SHARED(128, "%64, %65");
}
// clang-format on

}  // namespace jaxggml::cuda::ptx
