// The searches, compiled once per instruction set.
#include "search/kernels.h"

#include "formats/list.h"
#include "search/writers.h"

namespace jaxggml::inline JAXGGML_TARGET::search {
namespace {

template <class F>
concept Searchable = requires(Group<F::kValues> x, Bytes<F::kBytes> out) { write(F{}, x, out); };

template <class F>
concept Direct = requires(Group<32> x, Bytes<F::kBytes> out) { write_directly(F{}, x, out); };

template <class F>
void encode_alone(InputFloats x, int64_t first, uint8_t* block) {
  Fragment fragment;
  for (int i = 0; i < Fragment::kCount; ++i) fragment.values[i] = x[first + i];
  F::encode(fragment, block);
}

template <class F, bool kDirect>
void encode(const Search& search, int64_t first, int64_t end) {
  for (; first < end; first += kWidth * F::kValues) {
    const int64_t left = (end - first) / F::kValues;
    const int count = left < kWidth ? left : kWidth;
    const Values<F::kValues> values(search, first, count);
    Bytes<F::kBytes> bytes(values.finite());
    uint8_t* out = search.out + first / F::kValues * F::kBytes;
    if constexpr (kDirect) {
      write_directly(F{}, values.group(), bytes);
      bytes.store(out, count);
      for (int lane = 0; lane < count; ++lane) {
        if (values.ordinary()[lane]) continue;
        encode_alone<F>(search.x, first + lane * F::kValues, out + lane * F::kBytes);
      }
    } else {
      write(F{}, values.group(), bytes);
      bytes.store(out, count);
    }
  }
}

}  // namespace

SearchKernels kernels_of(int32_t type) {
  SearchKernels kernels;
  visit_format(type, [&]<class F>(F) {
    if constexpr (Searchable<F>) kernels.search = encode<F, false>;
    if constexpr (Direct<F>) kernels.direct = encode<F, true>;
  });
  return kernels;
}

}  // namespace jaxggml::inline JAXGGML_TARGET::search
