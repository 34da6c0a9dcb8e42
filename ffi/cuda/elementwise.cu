// The elementwise step on CUDA: an element to a thread, and for a reduction, a row to a block.
//
// The work is small, so what counts is the time from the previous kernel's end to this one's. All
// that needs no operand is therefore done before the wait, and the loads after it go out together.
#include "cuda/context.h"
#include "cuda/launch.h"
#include "cuda/ptx.cuh"
#include "ops/elementwise.h"

namespace jaxggml::cuda {
namespace {

constexpr uint32_t kThreads = 128;
constexpr int kMostParts = 6;  // They fit the 4 KiB that a kernel's parameters can always have.

struct Arguments {
  uint32_t first_blocks[kMostParts];
  Part parts[kMostParts];
};

// An instruction picks its registers at run time, so they are in shared memory.
class Interpreter {
 public:
  JAXGGML_FN Interpreter(const Part& part, uint32_t* shared)
      : part_(part), registers_(shared + threadIdx.x) {
    // Each lane keeps one instruction, which is quicker to fetch than a cold parameter.
    static_assert(int(Most::kInstructions) <= 32);
    instruction_ = bits_as<uint32_t>(part.instructions[threadIdx.x % 32]);
    for (int i = 0; i < part.constant_count; ++i) at(part.load_count + i) = part.constants[i];
  }

  JAXGGML_FN void locate(const Position& position) {
#pragma unroll
    for (int i = 0; i < kPartLoads; ++i) {
      if (i >= part_.load_count) break;
      const Access& load = part_.loads[i];
      loads_[i].type = load.type;
      loads_[i].data = static_cast<char*>(load.data) + load.index(position) * bytes_of(load.type);
      // The L2 cache is coherent, so this is safe even for what the previous kernel still writes.
      ptx::prefetch_line(loads_[i].data);
    }
  }

  // All lanes of a warp must call it together.
  JAXGGML_FN uint32_t evaluate() {
    uint32_t bits[kPartLoads];
#pragma unroll
    for (int i = 0; i < kPartLoads && i < part_.load_count; ++i) bits[i] = loads_[i].bits(0);
#pragma unroll
    for (int i = 0; i < kPartLoads && i < part_.load_count; ++i) at(i) = loads_[i].widen(bits[i]);

    uint32_t result = 0;
#pragma unroll 1
    for (int n = 0; n < part_.instruction_count; ++n) {
      const auto own = bits_as<Instruction>(__shfl_sync(~0u, instruction_, n));
      const Register a = at(own.a), b = at(own.b), c = at(own.c);
      const auto apply = [&](auto function) { result = function(a, b, c).bits; };
      if (own.opcode <= Opcode::kCopy) {
        // The commonest are all computed and one is picked, as a jump would miss the code cache.
#pragma unroll
        for (int each = 0; each <= int(Opcode::kCopy); ++each) {
          with_function(Opcode(each), [&](auto function) {
            result = own.opcode == Opcode(each) ? function(a, b, c).bits : result;
          });
        }
      } else {
        with_function(own.opcode, apply);
      }
      at(part_.first_result() + n) = result = rounded(own.rounding, result);
    }
    return result;
  }

 private:
  JAXGGML_FN uint32_t& at(uint32_t number) const { return registers_[number * kThreads]; }

  const Part& part_;
  uint32_t* const registers_;
  uint32_t instruction_;
  Access loads_[kPartLoads];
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

__global__ void __launch_bounds__(kThreads) run_parts(const __grid_constant__ Arguments a) {
  extern __shared__ uint32_t part_registers[];
  ptx::let_next_kernel_start();
  uint32_t number = 0;
#pragma unroll
  for (int i = 1; i < kMostParts; ++i) number += blockIdx.x >= a.first_blocks[i];
  const Part& part = a.parts[number];
  const bool reduces = part.reduction != Reduction::kNone;
  const uint32_t length = reduces ? part.columns() : kThreads;
  const uint32_t first = (blockIdx.x - a.first_blocks[number]) * length;
  const uint32_t end = min(first + length, part.count);

  Interpreter interpreter(part, part_registers);
  float total = identity_of(part.reduction);
#pragma unroll 1
  for (uint32_t base = first; base < end; base += kThreads) {
    // Threads past the end repeat the last element, so that their warps stay together.
    const bool is_live = base + threadIdx.x < end;
    const Position position = part.position_of(min(base + threadIdx.x, end - 1));
    interpreter.locate(position);
    const int64_t index = part.store.index(position);
    const int32_t* place_at = static_cast<const int32_t*>(part.places.data);
    if (place_at) ptx::prefetch_line(place_at += part.places.index(position));

    ptx::wait_for_previous_kernel();
    const uint32_t place = place_at ? *place_at : 0;
    const Register result = interpreter.evaluate();
    if (is_live && !reduces) part.store_at(index, place, result.bits);
    if (is_live && reduces) total = combined(part.reduction, total, result.f());
  }
  if (!reduces) return;
  const Register result = reduce_block(part.reduction, total);
  if (threadIdx.x == 0) part.store.store(part.store.index(part.position_of(first)), result.bits);
}

}  // namespace

void run(std::span<const ElementwiseStep> steps, const Context& context) {
  const std::vector<Part> parts = parts_of(steps);
  const auto* kernel = reinterpret_cast<const void*>(run_parts);
  prefer_max_shared_memory(kernel);
  for (size_t first = 0; first < parts.size(); first += kMostParts) {
    Arguments arguments{};
    std::ranges::fill(arguments.first_blocks, UINT32_MAX);
    uint32_t blocks = 0;
    int registers = 0;
    for (size_t i = 0; i < kMostParts && first + i < parts.size(); ++i) {
      const Part& part = arguments.parts[i] = parts[first + i];
      arguments.first_blocks[i] = blocks;
      blocks +=
          ceil_div(part.count, part.reduction == Reduction::kNone ? kThreads : part.columns());
      registers = std::max(registers, part.register_count());
    }
    const int shared_bytes = registers * kThreads * sizeof(uint32_t);
    launch(kernel, {dim3(blocks), kThreads, shared_bytes, context.queue.early()},
           context.queue.stream, arguments);
  }
}

}  // namespace jaxggml::cuda
