// Tokens whose jobs overflow the workspace are grouped and multiplied a slab at a time.
#pragma once

#include <algorithm>
#include <vector>

#include "core/problems.h"

namespace jaxggml::cuda {

// Cuts a product with ids into equal ones of at most `most_jobs`, which must hold one token's.
// `value_bytes` are those of an activation, which may be FP8 whatever its type says.
inline std::vector<Product> routed_slabs(const Product& product, size_t most_jobs,
                                         int value_bytes) {
  const int64_t used = product.set_size.count, tokens = product.jobs / used;
  const int64_t step = even_split_size(tokens, std::min<int64_t>(most_jobs / used, tokens));
  std::vector<Product> slabs;
  for (int64_t first = 0; first < tokens; first += step) {
    Product& slab = slabs.emplace_back(product);
    slab.jobs = std::min(step, tokens - first) * used;
    slab.ids += first * used;
    const int64_t skipped = product.input_of(first * used) * int64_t{product.up.columns};
    slab.x.data = static_cast<const char*>(product.x.data) + skipped * value_bytes;
    slab.out = product.out.from(first * used * product.up.rows);
  }
  return slabs;
}

}  // namespace jaxggml::cuda
