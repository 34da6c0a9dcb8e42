// Which instruction sets this processor runs.
#pragma once

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace jaxggml::cpu {

#if defined(__x86_64__)
// Every processor with AVX2 and FMA also has F16C.
inline bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

inline bool has_avx512_vnni() {
  return has_avx2() && __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2") &&
         __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
         __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
}
#elif defined(__aarch64__) && defined(__linux__)
inline bool has_neon_dot_products() { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
#elif defined(__aarch64__) && defined(__APPLE__)
inline bool has_neon_dot_products() { return true; }  // Every Mac since the M1.
#else
inline bool has_neon_dot_products() { return false; }
#endif

}  // namespace jaxggml::cpu
