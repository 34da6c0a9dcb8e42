// The elementwise step on CUDA: an element to a thread, and for a reduction, a row to a block.
//
// The work is small, so what counts is latency, and most of that is misses in the caches for code
// and parameters. So a block fetches its whole part at once, loops stay rolled, and rare
// instructions lie outside the common path.
#include "cuda/context.h"
#include "cuda/launch.h"
#include "cuda/ptx.cuh"
#include "ops/elementwise.h"

namespace jaxggml::cuda {
namespace {

constexpr uint32_t kThreads = 128;
constexpr size_t kMostParts = 6;  // They fit the 4 KiB that a kernel's parameters can always have.

// blockIdx.y picks the part.
struct Arguments {
  Part parts[kMostParts];
};

JAXGGML_FN void fetch_part(Part& to, const Part& from) {
  // Through a generic address, these loads go out together. As parameters, they would take turns.
  const auto* words = reinterpret_cast<const uint4*>(&from);
  asm("" : "+l"(words));
  static_assert(sizeof(Part) % sizeof(uint4) == 0 && sizeof(Part) <= kThreads * sizeof(uint4));
  if (threadIdx.x < sizeof(Part) / sizeof(uint4)) {
    reinterpret_cast<uint4*>(&to)[threadIdx.x] = words[threadIdx.x];
  }
  __syncthreads();
}

__device__ __noinline__ uint32_t rare_result(Opcode opcode, uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result = 0;
  with_function(opcode, [&](auto function) { result = function(a, b, c).bits; });
  return result;
}

// An instruction picks its registers at run time, so they are in shared memory.
class Interpreter {
 public:
  JAXGGML_FN Interpreter(const Part& part, uint32_t* shared)
      : part_(part), registers_(shared + threadIdx.x) {
#pragma unroll 1
    for (int i = 0; i < part.constant_count; ++i) at(part.load_count + i) = part.constants[i];
  }

  // Leaves each load's index in its register. It reads no operand, so it can precede the wait.
  JAXGGML_FN void locate(const Position& position) const {
#pragma unroll 1
    for (int i = 0; i < part_.load_count; ++i) {
      const Access& load = part_.loads[i];
      const int32_t index = at(i) = load.index(position);
      // The L2 cache is coherent, so this is safe even for what the previous kernel still writes.
      ptx::prefetch_line(load.address(index));
    }
  }

  JAXGGML_FN uint32_t evaluate() const {
    load();
    uint32_t result = 0;
#pragma unroll 1
    for (int n = 0; n < part_.instruction_count; ++n) {
      const Instruction own = part_.instructions[n];
      const uint32_t a = at(own.a), b = at(own.b), c = at(own.c);
      // The commonest instructions are all computed, and one is picked, which takes no jump.
#pragma unroll
      for (int each = 0; each <= int(Opcode::kCopy); ++each) {
        with_function(Opcode(each), [&](auto function) {
          result = own.opcode == Opcode(each) ? function(a, b, c).bits : result;
        });
      }
      if (own.opcode > Opcode::kCopy) result = rare_result(own.opcode, a, b, c);
      at(part_.first_result() + n) = result = rounded(own.rounding, result);
    }
    return result;
  }

 private:
  // Asynchronous copies let a rolled loop have all its loads on their way at once. They move
  // aligned words, so each takes the bytes of its word up to the end of its element.
  JAXGGML_FN void load() const {
    uint32_t skipped = 0;  // Two bits for each load: the bytes before its element.
#pragma unroll 1
    for (int i = 0; i < part_.load_count; ++i) {
      const Access& load = part_.loads[i];
      const char* element = load.address(at(i));
      const uint32_t skip = reinterpret_cast<uintptr_t>(element) % 4;
      skipped |= skip << 2 * i;
      asm volatile(
          "cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(ptx::shared_address(&at(i))),
          "l"(element - skip), "r"(skip + load.bytes)
          : "memory");
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
#pragma unroll 1
    for (int i = 0; i < part_.load_count && part_.has_narrow_loads; ++i, skipped >>= 2) {
      at(i) = part_.loads[i].widen(at(i) >> skipped % 4 * 8);
    }
  }

  JAXGGML_FN uint32_t& at(uint32_t number) const { return registers_[number * kThreads]; }

  const Part& part_;
  uint32_t* const registers_;
};

JAXGGML_FN float reduce_block(Reduction reduction, float own) {
  __shared__ float of_warps[kThreads / 32];
  for (int distance = 16; distance; distance /= 2) {
    own = combined(reduction, own, __shfl_xor_sync(~0u, own, distance));
  }
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = own;
  __syncthreads();
  own = of_warps[0];
  for (uint32_t i = 1; i < kThreads / 32; ++i) own = combined(reduction, own, of_warps[i]);
  return own;
}

JAXGGML_FN void reduce_row(const Part& part, const Interpreter& interpreter) {
  const uint32_t first = blockIdx.x * part.columns();
  float total = identity_of(part.reduction);
  ptx::wait_for_previous_kernel();
  for (uint32_t column = threadIdx.x; column < part.columns(); column += kThreads) {
    interpreter.locate(part.position_of(first + column));
    total = combined(part.reduction, total, bits_as<float>(interpreter.evaluate()));
  }
  const Register result = reduce_block(part.reduction, total);
  if (threadIdx.x == 0) part.store.store(part.store.index(part.position_of(first)), result.bits);
}

JAXGGML_FN void map_element(const Part& part, const Interpreter& interpreter) {
  const uint32_t number = blockIdx.x * kThreads + threadIdx.x;
  if (number >= part.count) return;
  const Position position = part.position_of(number);
  interpreter.locate(position);
  const int32_t index = part.store.index(position);
  const auto* place = static_cast<const uint32_t*>(part.places.data);
  if (place) ptx::prefetch_line(place += part.places.index(position));

  ptx::wait_for_previous_kernel();
  const uint32_t moved = place ? *place : 0;
  part.store_at(index, moved, interpreter.evaluate());
}

template <bool kMayReduce>
__global__ void __launch_bounds__(kThreads) run_parts(const __grid_constant__ Arguments a) {
  extern __shared__ uint32_t part_registers[];
  __shared__ alignas(Part) char bytes[sizeof(Part)];
  Part& part = reinterpret_cast<Part&>(bytes);
  ptx::let_next_kernel_start();
  fetch_part(part, a.parts[blockIdx.y]);
  const Interpreter interpreter(part, part_registers);
  if (!kMayReduce || part.reduction == Reduction::kNone) return map_element(part, interpreter);
  if (blockIdx.x < part.count / part.columns()) reduce_row(part, interpreter);
}

}  // namespace

void run(std::span<const ElementwiseStep> steps, const Context& context) {
  const std::vector<Part> all = parts_of(steps);
  for (size_t first = 0; first < all.size(); first += kMostParts) {
    const auto parts = std::span(all).subspan(first, std::min(kMostParts, all.size() - first));
    Arguments arguments{};
    std::ranges::copy(parts, arguments.parts);
    uint32_t blocks = 0;
    int registers = 0;
    bool may_reduce = false;
    for (const Part& part : parts) {
      const bool reduces = part.reduction != Reduction::kNone;
      blocks = std::max(blocks, ceil_div(part.count, reduces ? part.columns() : kThreads));
      registers = std::max(registers, part.register_count());
      may_reduce |= reduces;
    }
    const auto* kernel =
        reinterpret_cast<const void*>(may_reduce ? run_parts<true> : run_parts<false>);
    prefer_max_shared_memory(kernel);
    const int shared_bytes = registers * kThreads * sizeof(uint32_t);
    launch(kernel, {dim3(blocks, parts.size()), kThreads, shared_bytes, context.queue.early()},
           context.queue.stream, arguments);
  }
}

}  // namespace jaxggml::cuda
