// Converts between quantized blocks and floats on CPU.
#include <algorithm>
#include <vector>

#include "cpu/operations.h"
#include "formats/list.h"
#include "formats/piece.h"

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

namespace {

// For each id, whether it is in range and the last of its value in its list.
std::vector<bool> find_kept(const Encoding& encoding) {
  const size_t writes = encoding.writes.count;
  std::vector<bool> kept(encoding.lists * writes);
  std::vector<std::pair<int32_t, uint32_t>> sorted(writes);
  for (size_t first = 0; first < kept.size(); first += writes) {
    for (size_t i = 0; i < writes; ++i) sorted[i] = {encoding.ids[first + i], first + i};
    std::ranges::sort(sorted);
    for (size_t i = 0; i < writes; ++i) {
      const auto [id, entry] = sorted[i];
      kept[entry] = encoding.in_range(id) && (i + 1 == writes || sorted[i + 1].first != id);
    }
  }
  return kept;
}

}  // namespace

void encode(const Encoding& encoding, const Workers& workers) {
  const std::vector<bool> kept = find_kept(encoding);
  visit_format(encoding.type, [&]<class F>(F) {
    if constexpr (Encodable<F>) {
      const int64_t pieces = int64_t{encoding.count} * encoding.pieces.count;
      workers.for_each(pieces, kRunValues, [&](int64_t item, int) {
        const FastDivisor::Result position = encoding.pieces.divmod(item);
        const uint32_t row = position.quotient, piece = position.remainder;
        uint32_t target = row;
        if (encoding.ids) {
          const Encoding::Write write = encoding.write_of(row);
          if (!kept[write.entry]) return;
          target = encoding.target_of(write, encoding.ids[write.entry]);
        }
        const int size = size_of_piece<F>(encoding, piece);
        Fragment fragment;
        encoding.x.specialize(
            [&](InputFloats x) { fragment = read_piece(encoding, x, row, piece, size); });
        write_piece<F>(encoding, fragment, target, piece, size,
                       piece_at<F>(encoding, target, piece));
      });
    }
  });
}

}  // namespace jaxggml::cpu
