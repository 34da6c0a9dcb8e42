// Besides lone launches, this knows those that share their kernels with the launches that continue
// them. Where the kernels cannot do that after all, the launches run one by one.
#include "cuda/chain.h"

#include <optional>

#include "cuda/attention/attend.h"
#include "cuda/gemm/gemm.h"
#include "ops/attention.h"
#include "ops/products.h"
#include "ops/rope.h"
#include "ops/rows.h"

namespace jaxggml::cuda {
namespace {

using Launch = Launches::value_type;

template <class... Steps>
bool has(const Launch& launch) {
  return (std::holds_alternative<Steps>(launch.steps[0]) || ...);
}

class Chain {
 public:
  Chain(Launches launches, const Binder& bound, const Queue& queue)
      : left_(launches),
        bound_(bound),
        queue_(queue),
        has_experts_(std::ranges::any_of(launches, has<MoeStep, MulMatIdStep>)) {}

  void run() {
    while (!left_.empty()) {
      const size_t count = run_continued();
      if (!count) run_alone();
      left_ = left_.subspan(std::max<size_t>(count, 1)), is_first_ = false;
    }
  }

 private:
  // For one kernel that does the work of the next `count` launches, from the i-th on.
  Queue queue_of(size_t i, size_t count = 1) const {
    const bool can_read_ahead =
        std::ranges::all_of(left_.subspan(i, count), &Launch::can_read_ahead);
    return is_first_ && i == 0 ? queue_
                               : queue_.then(can_read_ahead ? Start::kReadAhead : Start::kEarly);
  }

  template <class Own>
  Own step_of(size_t i) const {
    return bound_(std::get<Own>(left_[i].steps[0]));
  }

  template <class Own>
  bool continues(size_t i) const {
    return i < left_.size() && left_[i].continues && has<Own>(left_[i]);
  }

  // The next `mul_mat` after this launch, unless experts come before it.
  std::optional<Product> next_product() const {
    for (size_t i = 1; i < left_.size() && !has<MoeStep, MulMatIdStep, Fp8MatmulIdStep>(left_[i]);
         ++i) {
      if (has<MulMatStep>(left_[i])) return problem_of(step_of<MulMatStep>(i));
    }
    return std::nullopt;
  }

  void run_alone() const {
    const auto next = has<MulMatStep, MulMatIdStep>(left_[0]) ? next_product() : std::nullopt;
    left_[0].run(bound_, Context{queue_of(0), {next ? &*next : nullptr, has_experts_}});
  }

  // This and those below give the count of launches that they have run, which may be 0.
  size_t run_continued() const {
    if (has<RopeStoreStep>(left_[0]) && continues<FlashAttnStep>(1)) return attend_after_store();
    if (has<MulMatStep>(left_[0]) && continues<RopeStoreStep>(1)) return long_products(0);
    if (has<RouteStep>(left_[0]) && continues<MoeStep>(1)) return experts(1);
    if (has<MoeStep>(left_[0]) && continues<MulMatStep>(1))
      return step_of<MoeStep>(0).tensor_cores ? long_products(1) : experts(0);
    if (has<RmsNormStep>(left_[0]) && continues<RmsNormStep>(1)) return norms();
    return 0;
  }

  size_t attend_after_store() const {
    const auto step = step_of<FlashAttnStep>(1);
    store_and_attend(problem_of(step_of<RopeStoreStep>(0)), queue_of(0), problem_of(step),
                     workspace_of(step.workspace), queue_of(1));
    return 2;
  }

  // The i-th launch is products for the 8-bit GEMM. If i is 1, they add the experts of the `moe`
  // before them. They may also do the work of a `rope_store` after them.
  size_t long_products(size_t i) const {
    const std::vector<MulMatStep> steps = left_[i].all<MulMatStep>(bound_);
    require(steps[0].eight_bits, "only the 8-bit GEMM does the work of these steps");
    const std::vector<Product> products = problems_of<MulMatStep>(steps);
    GemmEnds ends{};
    RopeStore store;
    if (continues<RopeStoreStep>(i + 1)) {
      store = problem_of(step_of<RopeStoreStep>(i + 1));
      if (gemm_can_store(products, store, queue_)) ends.store = &store;
    }
    ExpertBlock block;
    if (i) {
      const auto step = step_of<MoeStep>(0);
      block = problem_of(step), ends.experts = &block;
      require(block.out.data == products[0].x.data && block.tokens == products[0].jobs &&
                  block.down.up.rows == products[0].up.columns,
              "these products do not read the experts' sum");
      multiply_experts(block, workspace_of(step.workspace), queue_of(0));
    }
    const size_t count = ends.store ? 2 : 1;
    gemm(products, nullptr, workspaces_of<MulMatStep>(steps), queue_of(i, count), ends);
    return i + count;
  }

  // The i-th launch is `moe`, after its `route` if i is 1. Two products after it take the places of
  // a shared expert's, but their result stays apart.
  size_t experts(size_t i) const {
    const auto step = step_of<MoeStep>(i);
    const size_t count = i + (continues<MulMatStep>(i + 1) && continues<MulMatStep>(i + 2) ? 3 : 1);
    if (i && !left_[0].can_read_ahead) return 0;  // The bias is read before the logits are there.
    ExpertBlock block = problem_of(step);
    require(!step.tensor_cores, "only the matvec shares its launches with other steps");
    if (count > i + 1) {
      require(!step.shared_up, "these products cannot run beside the experts");
      block.shared_hidden = problem_of(step_of<MulMatStep>(i + 1));
      block.shared_down = problem_of(step_of<MulMatStep>(i + 2));
    }
    const Routing routing = i ? problem_of(step_of<RouteStep>(0)) : Routing{};
    moe(block, /*tensor_cores=*/false, workspace_of(step.workspace), queue_of(0, count),
        i ? &routing : nullptr);
    return count;
  }

  size_t norms() const {
    std::vector<Normalizing> chain;
    do chain.push_back(problem_of(step_of<RmsNormStep>(chain.size())));
    while (continues<RmsNormStep>(chain.size()));
    rms_norm(chain, queue_of(0, chain.size()));
    return chain.size();
  }

  Launches left_;
  const Binder& bound_;
  const Queue queue_;
  const bool has_experts_;
  bool is_first_ = true;
};

}  // namespace

void run_chain(Launches launches, const Binder& bound, const Queue& queue) {
  Chain(launches, bound, queue).run();
}

}  // namespace jaxggml::cuda
