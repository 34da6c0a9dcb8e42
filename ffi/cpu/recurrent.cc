// Divides ssm_conv and gated_delta_net among the CPU's threads.
#include "ops/recurrent.h"

#include "cpu/context.h"
#include "cpu/pieces.h"
#include "cpu/recurrent_scratch.h"

namespace jaxggml::cpu {

void run(const SsmConvStep& step, const Context& context) {
  const Convolution conv = problem_of(step);
  const int64_t rows = conv.layout.count + int64_t{conv.layout.sequences} * conv.taps;
  const int threads = context.workers.threads_for(rows * conv.channels * Workers::kFloatCost);
  Pieces<float> scratch(threads, conv_scratch_floats(conv));
  context.workers.run(ceil_div(conv.channels, kConvChannels), threads,
                      [&](int64_t task, int thread) {
                        context.kernels.convolve(conv, task * kConvChannels, scratch[thread]);
                      });
}

void run(const GatedDeltaNetStep& step, const Context& context) {
  const DeltaNet net = problem_of(step);
  const int threads = context.workers.threads_for(step.out.count * net.k.columns * 3);
  Pieces<float> scratch(threads, DeltaScratch(net).floats);
  const int64_t tasks = int64_t{net.layout.sequences} * net.heads;
  context.workers.run(tasks, threads, [&](int64_t task, int thread) {
    context.kernels.delta_net(net, task / net.heads, task % net.heads, scratch[thread]);
  });
}

}  // namespace jaxggml::cpu
