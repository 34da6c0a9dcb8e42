// Hands the blocks of whole tensors to the kernels in search/.
#include <stdexcept>

#include "cpu/operations.h"

namespace jaxggml::cpu {
namespace {

// A value takes at least as long as `cost` values of a product.
void run(SearchKernel kernel, const Search& search, int cost, const Workers& workers) {
  // Whole blocks of any format, and enough to fill the widest registers.
  constexpr int64_t kTaskValues = 1 << 13;
  const int64_t values = search.rows * search.columns;
  const int threads = workers.threads_for(values * cost);
  workers.run(ceil_div(values, kTaskValues), threads, [&](int64_t task, int) {
    kernel(search, task * kTaskValues, std::min(values, (task + 1) * kTaskValues));
  });
}

}  // namespace

void quantize_by_search(const Search& search, const Kernels& kernels, const Workers& workers) {
  const SearchKernel kernel = kernels.search_of_format(search.type).search;
  if (!kernel) throw std::invalid_argument("this type has no search");
  run(kernel, search, 16, workers);
}

void quantize(const Encoding& encoding, const Kernels& kernels, const Workers& workers) {
  const SearchKernel kernel = kernels.search_of_format(encoding.type).direct;
  if (!kernel || encoding.ids || encoding.scale.data) return encode(encoding, workers);
  const Search rows = {encoding.x,    nullptr,        encoding.out,
                       encoding.type, encoding.count, encoding.columns};
  run(kernel, rows, 1, workers);
}

}  // namespace jaxggml::cpu
