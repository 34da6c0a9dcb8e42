#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <cstring>

#include "cpu/operations.h"
#include "cpu/processor.h"
#include "handlers/host_search.h"
#include "handlers/module.h"

namespace jaxggml {
namespace {

struct InstructionSet {
  std::string_view name;
  const cpu::Kernels* kernels;
  bool runs_here;
};

// Best first.
const std::vector<InstructionSet>& instruction_sets() {
  static const std::vector<InstructionSet> sets = {
#ifdef JAXGGML_HAS_AVX2
      {"avx512", &cpu::kAvx512Kernels, cpu::has_avx512_vnni()},
      {"avx2", &cpu::kAvx2Kernels, cpu::has_avx2()},
#endif
#ifdef JAXGGML_HAS_NEON
      {"neon", &cpu::kNeonKernels, cpu::has_neon_dot_products()},
#endif
      {"baseline", &cpu::kBaselineKernels, true},
  };
  return sets;
}

std::vector<std::string_view> names(bool only_those_that_run) {
  std::vector<std::string_view> found;
  for (const InstructionSet& set : instruction_sets()) {
    if (set.runs_here || !only_those_that_run) found.push_back(set.name);
  }
  return found;
}

// A program may have been compiled on another machine, so its path is a wish.
const cpu::Kernels& kernels_for(const Call& call) {
  for (const InstructionSet& set : instruction_sets()) {
    if (set.runs_here && set.name == call.path()) return *set.kernels;
  }
  return cpu::kBaselineKernels;
}

const cpu::Kernels& best_kernels() {
  return *std::ranges::find(instruction_sets(), true, &InstructionSet::runs_here)->kernels;
}

cpu::Workers workers_of(ffi::ThreadPool& pool) {
  return {pool.num_threads(),
          [&pool](std::function<void()> task) { pool.Schedule(std::move(task)); }};
}

struct Cpu {
  using Context = ffi::ThreadPool;
  static constexpr std::initializer_list<ffi::Traits> kTraits = {};

  static void run(ffi::ThreadPool pool, const Call& call, const Product& product) {
    cpu::multiply({&product, 1}, kernels_for(call), workers_of(pool));
  }

  static void run(ffi::ThreadPool pool, const Call& call, const Attention& attention) {
    cpu::attend(attention, kernels_for(call), workers_of(pool));
  }

  static void run(ffi::ThreadPool pool, const Call& call, const SoftMax& problem) {
    cpu::soft_max(problem, kernels_for(call), workers_of(pool));
  }

  static void run(ffi::ThreadPool pool, const Call&, const Routing& routing) {
    cpu::route(routing, workers_of(pool));
  }

  static void run(ffi::ThreadPool pool, const Call& call, const Decoding& decoding) {
    cpu::decode(decoding, kernels_for(call), workers_of(pool));
  }

  static void run(ffi::ThreadPool pool, const Call& call, const Encoding& encoding) {
    cpu::quantize(encoding, kernels_for(call), workers_of(pool));
  }

  static void run(ffi::ThreadPool pool, const Call& call, const Search& search) {
    cpu::quantize_by_search(search, kernels_for(call), workers_of(pool));
  }

  static void run(ffi::ThreadPool pool, const Call&, const Normalizing& problem) {
    cpu::rms_norm(problem, workers_of(pool));
  }

  static void run(ffi::ThreadPool pool, const Call&, const RopeStore& problem) {
    cpu::rope_store(problem, workers_of(pool));
  }

  static void run(ffi::ThreadPool, const Call&, const Copy& copy) {
    std::memmove(copy.to, copy.from, copy.bytes);
  }

  static void run(ffi::ThreadPool pool, const Call& call, const ExpertBlock& block) {
    cpu::moe(block, kernels_for(call), workers_of(pool));
  }

  static void run(ffi::ThreadPool, const Call&, const Fp8Product&) {
    throw std::invalid_argument("fp8_matmul has no CPU kernel of its own");
  }

  static void run(ffi::ThreadPool pool, const Call&, const Sequence& steps) {
    for (std::span<const Step> left = steps; !left.empty();) {
      const Call& call = left[0].call;
      const std::vector<Product> joined = joinable(
          left, [](auto products, const Call&) { return cpu::share_activations(products); });
      if (joined.empty()) {
        std::visit([&](const auto& problem) { run(pool, call, problem); }, left[0].problem);
      } else {
        cpu::multiply(joined, kernels_for(call), workers_of(pool));
      }
      left = left.subspan(std::max<size_t>(joined.size(), 1));
    }
  }
};

}  // namespace
}  // namespace jaxggml

NB_MODULE(_jaxggml_cpu, module) {
  jaxggml::define_targets<jaxggml::Cpu>(module, jaxggml::Parser<&jaxggml::Call::search>{"search"});
  jaxggml::define_host_search(module, jaxggml::best_kernels());
  module.def("built", [] { return jaxggml::names(false); });
  module.def("paths", [] { return jaxggml::names(true); });
}
