// Blocks to floats and back, on CPU.
#include <vector>

#include "cpu/operations.h"
#include "formats/encoding.h"
#include "formats/list.h"

namespace jaxggml::cpu {

void decode(const Decoding& decoding, const Kernels& kernels, const Workers& workers) {
  const int64_t columns = decoding.stack.columns;
  const auto decode_row = kernels.of_format(decoding.stack.type).decode;
  std::vector<float> scratch(workers.threads_for(decoding.count * columns) * columns);
  workers.for_each(decoding.count, columns, [&](int64_t row, int thread) {
    float* values = &scratch[thread * columns];
    float factor = 1;
    if (const int64_t source = decoding.source_of(row); source >= 0) {
      decode_row(decoding.stack.row(0, source), columns, values);
      factor = decoding.factor_of(source);
    } else {
      std::fill_n(values, columns, 0.0f);
    }
    const OutputFloats out = decoding.out;
    for (int64_t i = 0; i < columns; ++i) out.store(row * columns + i, values[i] * factor);
  });
}

void encode(const Encoding& encoding, const Workers& workers) {
  visit_format(encoding.type, [&]<class F>(F) {
    if constexpr (Encodable<F>) {
      workers.for_each(encoding.blocks, F::kValues, [&](int64_t block, int) {
        encode_block<F>(encoding.x, block, encoding.out);
      });
    }
  });
}

}  // namespace jaxggml::cpu
