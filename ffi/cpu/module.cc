// The CPU module: picks an instruction set, and runs plans on XLA's thread pool.
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <cstring>

#include "cpu/context.h"
#include "cpu/host_search.h"
#include "cpu/processor.h"
#include "plan/handler.h"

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
const cpu::Kernels& kernels_for(std::string_view path) {
  for (const InstructionSet& set : instruction_sets()) {
    if (set.runs_here && set.name == path) return *set.kernels;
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
  using Step = cpu::Step;
  using Context = ffi::ThreadPool;
  static constexpr std::initializer_list<ffi::Traits> kTraits = {};
  static constexpr char kPlanType[] = "jaxggml_cpu_plan";

  static void execute(const Plan<Step>& plan, const Binder& bound, ffi::ThreadPool pool) {
    plan.copy_updated(bound, std::memmove);
    const cpu::Context context{kernels_for(plan.path()), workers_of(pool)};
    for (const auto& launch : plan.launches()) launch.run(bound, context);
  }
};

}  // namespace
}  // namespace jaxggml

NB_MODULE(_jaxggml_cpu, module) {
  jaxggml::Handler<jaxggml::Cpu>::define(module);
  jaxggml::define_host_search(module, jaxggml::best_kernels());
  module.def("built", [] { return jaxggml::names(false); });
  module.def("paths", [] { return jaxggml::names(true); });
}
