// Asynchronous copies from global to shared memory, and the ways that threads wait for each other.
// An instruction that the architecture lacks compiles to nothing; the host never plans on it there.
#pragma once

#include "core/numeric.h"

#if __CUDA_ARCH__ >= 900
#define JAXGGML_SM90_ASM(...) asm volatile(__VA_ARGS__)
#define JAXGGML_ASK_BARRIER "mbarrier.try_wait.parity.shared.b64"
#else
#define JAXGGML_SM90_ASM(...)
#define JAXGGML_ASK_BARRIER "mbarrier.test_wait.parity.shared.b64"
#endif

// Where the TMA writes. Either is the thread block's own memory here, but sm_120 reaches
// `cluster` only through a call to the driver, and early compilers lack `cta`.
#if defined(__CUDA_ARCH_FEAT_SM90_ALL) || __CUDACC_VER_MAJOR__ < 13
#define JAXGGML_OWN_SHARED ".shared::cluster"
#else
#define JAXGGML_OWN_SHARED ".shared::cta"
#endif

namespace jaxggml::cuda::ptx {

#if __CUDA_ARCH__ >= 900
inline constexpr bool kHasBulkCopy = true;
#else
inline constexpr bool kHasBulkCopy = false;
#endif

JAXGGML_FN uint32_t shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

// True in one lane of a converged warp.
JAXGGML_FN bool elect_one() {
  uint32_t elected = threadIdx.x % 32 == 0;
  JAXGGML_SM90_ASM("{ .reg .pred p; elect.sync _|p, ~0; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// Tells the compiler that `value` is the same across the warp.
template <class T>
JAXGGML_FN T uniform(T value) {
  return __shfl_sync(~0u, value, 0);
}

// Barriers in shared memory, which count arrivals and bytes.

JAXGGML_FN void init_barrier(uint32_t barrier, uint32_t arrivals = 1) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

JAXGGML_FN void publish_barriers() {
  JAXGGML_SM90_ASM("fence.mbarrier_init.release.cluster;" :: : "memory");
}

JAXGGML_FN void arrive(uint32_t barrier) {
  asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(barrier)
               : "memory");
}

// Arrives at the barrier's twin in thread block `rank` of the cluster.
JAXGGML_FN void arrive_in_cluster(uint32_t barrier, uint32_t rank) {
  JAXGGML_SM90_ASM(
      "{ .reg .b32 twin; mapa.shared::cluster.u32 twin, %0, %1;\n"
      "  mbarrier.arrive.shared::cluster.b64 _, [twin]; }" ::"r"(barrier),
      "r"(rank) : "memory");
}

JAXGGML_FN void expect_bytes(uint32_t barrier, uint32_t bytes) {
  JAXGGML_SM90_ASM("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier),
                   "r"(bytes) : "memory");
}

// Waits a short while at most, and holds up the thread only where it uses the answer.
JAXGGML_FN bool has_passed(uint32_t barrier, uint32_t phase) {
  uint32_t passed;
  asm volatile("{ .reg .pred p; " JAXGGML_ASK_BARRIER " p, [%1], %2; selp.u32 %0, 1, 0, p; }"
               : "=r"(passed)
               : "r"(barrier), "r"(phase)
               : "memory");
  return passed;
}

JAXGGML_FN void wait_for_barrier(uint32_t barrier, uint32_t phase) {
  asm volatile(
      "{ .reg .pred done;\n"
      "again:\n"
      "  " JAXGGML_ASK_BARRIER
      " done, [%0], %1;\n"
#if __CUDA_ARCH__ < 900
      "  @!done nanosleep.u32 20;\n"
#endif
      "  @!done bra again; }" ::"r"(barrier),
      "r"(phase)
      : "memory");
}

// __syncthreads for the first kThreads threads.
template <int kThreads>
JAXGGML_FN void sync_first() {
  asm volatile("bar.sync 1, %0;" ::"n"(kThreads) : "memory");
}

// For any kThreads threads, at one of the barriers from 2 to 15.
template <int kThreads>
JAXGGML_FN void sync_at(uint32_t barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}

JAXGGML_FN void sync_cluster() {
  JAXGGML_SM90_ASM("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" :: : "memory");
}

// Afterwards, each thread sees what the others wrote before. Threads that have ended do not count.
JAXGGML_FN void sync_cluster_with_memory() {
  JAXGGML_SM90_ASM("barrier.cluster.arrive.release; barrier.cluster.wait.acquire;" :: : "memory");
}

// Programmatic dependent launch: a kernel launched that way may start once the previous one allows
// it. queue.h has the rules.

JAXGGML_FN void let_next_kernel_start() { JAXGGML_SM90_ASM("griddepcontrol.launch_dependents;"); }

JAXGGML_FN void wait_for_previous_kernel() {
  JAXGGML_SM90_ASM("griddepcontrol.wait;" :: : "memory");
}

// Ampere: each thread copies 16 bytes, and waits for its own copies or reports them to a barrier.

JAXGGML_FN void copy_16(uint32_t to, const void* from) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(to), "l"(from)
               : "memory");
}

// With a condition that the compiler would otherwise branch on.
JAXGGML_FN void copy_16_if(bool condition, uint32_t to, const void* from) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %2, 0;\n"
      "  @p cp.async.cg.shared.global [%0], [%1], 16; }" ::"r"(to),
      "l"(from), "r"(uint32_t{condition})
      : "memory");
}

// Reads only the first `bytes`, and writes zeros after them. These copies take no cache policy,
// for which ptxas 13.0 sometimes emits an illegal instruction.
JAXGGML_FN void copy_16(uint32_t to, const void* from, uint32_t bytes) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(bytes)
               : "memory");
}

JAXGGML_FN void copy_4(uint32_t to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}

JAXGGML_FN void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kGroupsLeft>
JAXGGML_FN void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kGroupsLeft) : "memory");
}

JAXGGML_FN void arrive_after_copies(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

// Hopper: one thread hands a whole range to the TMA, which reports to a barrier.

// Orders this thread's ordinary writes to shared memory before the TMA's accesses.
JAXGGML_FN void fence_bulk_copies() {
  JAXGGML_SM90_ASM("fence.proxy.async.shared::cta;" :: : "memory");
}

// Bytes that are read once should be first to leave the L2, or they clear it of everything else.
JAXGGML_FN uint64_t cache_policy(bool read_once) {
  uint64_t first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(normal));
  return read_once ? first : normal;
}

JAXGGML_FN void bulk_copy(uint32_t to, const void* from, uint32_t bytes, uint32_t barrier,
                          uint64_t policy) {
  JAXGGML_SM90_ASM("cp.async.bulk" JAXGGML_OWN_SHARED
                   ".global.mbarrier::complete_tx::bytes.L2::cache_hint"
                   " [%0], [%1], %2, [%3], %4;" ::"r"(to),
                   "l"(from), "r"(bytes), "r"(barrier), "l"(policy) : "memory");
}

// Copies to the same place, and reports to the same barrier, in both thread blocks of a cluster.
// Only the `wgmma` kernels run in pairs, and for other cards ptxas warns that this is slow.
JAXGGML_FN void bulk_copy_to_pair(uint32_t to, const void* from, uint32_t bytes, uint32_t barrier) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  JAXGGML_SM90_ASM(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1], %2, [%3], %4;" ::"r"(to),
      "l"(from), "r"(bytes), "r"(barrier), "h"(uint16_t{3}) : "memory");
#endif
}

// Only to the L2 cache.
JAXGGML_FN void bulk_prefetch(const void* from, uint32_t bytes) {
  JAXGGML_SM90_ASM("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

JAXGGML_FN void prefetch_line(const void* from) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(from));
}

JAXGGML_FN void prefetch_to_l1(const void* from) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(from) : "memory");
}

JAXGGML_FN void prefetch_tensor_map(const void* map) {
  JAXGGML_SM90_ASM("prefetch.tensormap [%0];" ::"l"(map));
}

// Copies the box of a two-dimensional tensor map whose corner is at (row, column).
JAXGGML_FN void box_copy(uint32_t to, const void* map, uint32_t row, uint32_t column,
                         uint32_t barrier, uint64_t policy) {
  JAXGGML_SM90_ASM("cp.async.bulk.tensor.2d" JAXGGML_OWN_SHARED
                   ".global.mbarrier::complete_tx::bytes.L2::cache_hint"
                   " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
                   "l"(map), "r"(column), "r"(row), "r"(barrier), "l"(policy) : "memory");
}

// The same in three dimensions.
JAXGGML_FN void box_copy(uint32_t to, const void* map, uint32_t plane, uint32_t row,
                         uint32_t column, uint32_t barrier, uint64_t policy) {
  JAXGGML_SM90_ASM("cp.async.bulk.tensor.3d" JAXGGML_OWN_SHARED
                   ".global.mbarrier::complete_tx::bytes.L2::cache_hint"
                   " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
                   "l"(map), "r"(column), "r"(row), "r"(plane), "r"(barrier),
                   "l"(policy) : "memory");
}

}  // namespace jaxggml::cuda::ptx
