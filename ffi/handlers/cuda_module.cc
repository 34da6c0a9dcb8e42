#include <nanobind/stl/vector.h>

#include "cuda/attention/attend.h"
#include "cuda/card.h"
#include "cuda/operations.h"
#include "cuda/soft_max/soft_max.h"
#include "handlers/module.h"

namespace jaxggml {
namespace {

// Enqueues one operation, knowing what comes before and after it in the same call.
struct Launcher {
  cudaStream_t stream;
  const Call& call;
  bool follows = false;
  const Product* next = nullptr;

  cuda::Path path() const {
    const cuda::Path wish = call.path() == "hopper" ? cuda::Path::kHopper : cuda::Path::kAmpere;
    return cuda::Card::current(wish).path;
  }

  // `activations` are the operands that the kernels read only once the earlier ones have ended.
  cuda::Queue queue(std::initializer_list<const void*> activations = {}) const {
    const cuda::Queue first{stream, path()};
    if (!follows) return first;
    return first.then(call.only_written(activations) ? cuda::Start::kReadAhead
                                                     : cuda::Start::kEarly);
  }

  void operator()(const Product& product) const {
    const cuda::Queue own = queue({product.x.data, product.residual.values.data});
    if (call.tensor_cores()) return cuda::matmul(product, call.workspace(), own);
    cuda::matvec(product, next, call.workspace(), own);
  }

  void operator()(const Fp8Product& product) const {
    cuda::matmul(product, call.workspace(), queue());
  }

  void operator()(const ExpertBlock& block) const {
    cuda::moe(block, call.tensor_cores(), call.workspace(),
              queue({block.hidden.x.data, block.addend.data, block.residual.values.data}));
  }

  void operator()(const Attention& a) const {
    cuda::attend(a, call.workspace(), queue({a.q.data, a.k.data, a.v.data}));
  }

  void operator()(const RopeStore& problem) const {
    const auto& [q, k, v] = problem.heads;
    cuda::rope_store(problem, queue({q.rows.x.data, k.rows.x.data, v.rows.x.data}));
  }

  void operator()(const SoftMax& problem) const {
    cuda::soft_max(problem, call.workspace(), path(), stream);
  }

  void operator()(const Encoding& encoding) const {
    cuda::encode(encoding, call.workspace(), path(), stream);
  }

  void operator()(const Normalizing& problem) const { cuda::rms_norm(problem, queue()); }
  void operator()(const Routing& routing) const { cuda::route(routing, queue()); }
  void operator()(const Decoding& decoding) const { cuda::decode(decoding, stream); }
};

// The first product among `steps`, unless experts come before it.
const Product* next_product(std::span<const Step> steps) {
  for (const Step& step : steps) {
    if (std::holds_alternative<ExpertBlock>(step.problem)) break;
    if (const auto* product = std::get_if<Product>(&step.problem)) return product;
  }
  return nullptr;
}

bool share_a_launch(std::span<const Product> products, const Call& last) {
  return !last.tensor_cores() && cuda::can_join_matvecs(products);
}

struct Cuda {
  using Context = ffi::PlatformStream<cudaStream_t>;
  // Without this, a call would split the CUDA graph around it.
  static constexpr std::initializer_list<ffi::Traits> kTraits = {ffi::Traits::kCmdBufferCompatible};

  static void run(cudaStream_t stream, const Call& call, const auto& problem) {
    Launcher{stream, call}(problem);
  }

  static void run(cudaStream_t stream, const Call&, const Copy& copy) {
    cuda::check(cudaMemcpyAsync(copy.to, copy.from, copy.bytes, cudaMemcpyDeviceToDevice, stream),
                "copying a cache");
  }

  static void run(cudaStream_t stream, const Call&, const Sequence& steps) {
    for (std::span<const Step> left = steps; !left.empty();) {
      const std::vector<Product> joined = joinable(left, share_a_launch);
      const auto rest = left.subspan(std::max<size_t>(joined.size(), 1));
      const Launcher launcher{stream, left[0].call, left.size() < steps.size(), next_product(rest)};
      if (joined.size() > 1) {
        cuda::joint_matvec(joined, launcher.next, launcher.queue({joined[0].x.data}));
      } else {
        std::visit(launcher, left[0].problem);
      }
      left = rest;
    }
  }
};

}  // namespace
}  // namespace jaxggml

NB_MODULE(_jaxggml_cuda, module) {
  jaxggml::define_targets<jaxggml::Cuda>(module);
  module.def("architectures", [] { return std::vector<int>{JAXGGML_MACHINE_CODE}; });
  module.def("ptx_architectures", [] { return std::vector<int>{JAXGGML_PTX}; });
  module.def("loaded_code", [] {
    const auto [architecture, has_wgmma] = jaxggml::cuda::loaded_code();
    return nanobind::make_tuple(architecture, has_wgmma);
  });
  module.def("workspace_bytes", [](bool tensor_cores, int64_t jobs, int64_t used, int64_t matrices,
                                   int64_t rows, int64_t columns, bool mixed) {
    const auto bytes =
        tensor_cores ? jaxggml::cuda::matmul_workspace : jaxggml::cuda::matvec_workspace;
    return bytes({jobs, used, matrices, rows, columns, mixed});
  });
  module.def("set_rows_workspace_bytes", jaxggml::cuda::encode_workspace);
  module.def("soft_max_workspace_bytes", jaxggml::cuda::soft_max_workspace);
  module.def("attention_workspace_bytes", [](const std::vector<uint32_t>& sizes, bool exact) {
    return jaxggml::cuda::attention_workspace(
        {sizes.at(0), sizes.at(1), sizes.at(2), sizes.at(3), sizes.at(4), sizes.at(5), sizes.at(6)},
        exact);
  });
}
