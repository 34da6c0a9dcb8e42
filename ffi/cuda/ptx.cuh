// Asynchronous copies from global to shared memory, and their barriers.
#pragma once

#include "core/numeric.h"

namespace jaxggml::cuda::ptx {

#if __CUDA_ARCH__ >= 900
inline constexpr bool kHasBulkCopy = true;
#else
inline constexpr bool kHasBulkCopy = false;
#endif

JAXGGML_FN uint32_t shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

// Ampere: each thread copies 16 bytes, and waits for groups of its own copies.

JAXGGML_FN void copy_16(uint32_t to, const void* from) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(to), "l"(from)
               : "memory");
}

JAXGGML_FN void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kGroupsLeft>
JAXGGML_FN void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kGroupsLeft) : "memory");
}

// Hopper: one thread hands a whole range to the copy engine, which reports to a barrier.

// True in one lane of a converged warp.
JAXGGML_FN bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, ~0; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

JAXGGML_FN void init_barrier(uint32_t barrier) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(barrier) : "memory");
}

JAXGGML_FN void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Orders this thread's ordinary writes to shared memory before the copy engine's.
JAXGGML_FN void fence_bulk_copies() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

JAXGGML_FN void expect_bytes(uint32_t barrier, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// Marks the bytes as first to leave the L2, which they would otherwise clear of everything else.
JAXGGML_FN void bulk_copy(uint32_t to, const void* from, uint32_t bytes, uint32_t barrier) {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;" ::"r"(to),
      "l"(from), "r"(bytes), "r"(barrier), "l"(policy)
      : "memory");
}

JAXGGML_FN void wait_for_barrier(uint32_t barrier, uint32_t phase) {
  uint32_t done;
  do {
    asm volatile(
        "{ .reg .pred p;\n"
        "  mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;\n"
        "  selp.u32 %0, 1, 0, p; }"
        : "=r"(done)
        : "r"(barrier), "r"(phase)
        : "memory");
  } while (!done);
}

}  // namespace jaxggml::cuda::ptx
