// Normalizes and rotates heads of queries or keys while they are still sums. Four neighbouring
// lanes hold a head, and each of them has both columns of every pair that it turns.
#pragma once

#include "cuda/gemm/tile.cuh"
#include "cuda/registers.cuh"
#include "cuda/scan.cuh"

namespace jaxggml::cuda {

// For the heads among kGroups groups, of one of the thread's two tokens.
template <int kGroups, int kColumns>
class HeadSums {
  static constexpr int kHeadGroups = kColumns / kGroupRows;

 public:
  JAXGGML_FN HeadSums(GroupSums<float>* sums, RowOrder order, int token)
      : sums_(sums), order_(order), token_(token) {}

  JAXGGML_FN void normalize(const Norm& norm) const {
#pragma unroll
    for (int head = 0; head < kGroups; head += kHeadGroups) {
      float squares = 0;
#pragma unroll
      for (int i = 0; i < 4 * kHeadGroups; ++i) squares = fmaf(at(head, i), at(head, i), squares);
      const float factor = norm.factor(sum_of_lanes<1, 4>(squares), kColumns);
#pragma unroll
      for (int i = 0; i < 4 * kHeadGroups; ++i)
        at(head, i) *= factor * load_floats<4>({norm.gain.data}, column_of(i / 4))[i % 4];
    }
  }

  // `number` is the token's.
  JAXGGML_FN void rotate(const Rotation& rotation, uint32_t number) const {
    const uint64_t angles = rotation.angles_of(number);
    rotation.interleaved ? turn<2>(rotation, angles) : turn<4>(rotation, angles);
  }

 private:
  JAXGGML_FN uint32_t column_of(int group) const { return order_.row_of(threadIdx.x, group); }

  // The i-th of the thread's columns, in the head that starts at that group.
  JAXGGML_FN float& at(int head, int i) const { return sums_[head + i / 4].at(token_, i % 4); }

  // A group has the first columns of kPairs pairs: two if those are neighbours, and otherwise four.
  template <int kPairs>
  JAXGGML_FN void turn(const Rotation& rotation, uint64_t angles) const {
#pragma unroll
    for (int group = 0; group < 2 * kHeadGroups / kPairs; ++group) {
      const uint64_t first = angles + column_of(group) * kPairs / 4;
      const auto cos = load_floats<kPairs>({rotation.cos}, first),
                 sin = load_floats<kPairs>({rotation.sin}, first);
#pragma unroll
      for (int i = 0; i < kGroups / kHeadGroups * kPairs; ++i) {
        const int head = i / kPairs * kHeadGroups, pair = i % kPairs,
                  own = 4 * group + pair * 4 / kPairs;
        float &a = at(head, own), &b = at(head, own + (kPairs == 2 ? 1 : 2 * kHeadGroups));
        const float turned = a * cos[pair] - b * sin[pair];
        b = b * cos[pair] + a * sin[pair], a = turned;
      }
    }
  }

  GroupSums<float>* const sums_;
  const RowOrder order_;
  const int token_;
};

// `numbers` are those of the thread's two tokens.
template <int kGroups>
JAXGGML_FN void finish_heads(GroupSums<float> (&sums)[kGroups], const GemmPart& part,
                             const uint32_t (&numbers)[2]) {
  const HeadWork& work = part.heads;
  const auto finish = [&]<int kColumns>() JAXGGML_INLINE {
    const HeadSums<kGroups, kColumns> first(sums, part.order, 0), second(sums, part.order, 1);
    if (work.norm.gain.data) first.normalize(work.norm), second.normalize(work.norm);
    if (work.rotation.pairs)
      first.rotate(work.rotation, numbers[0]), second.rotate(work.rotation, numbers[1]);
  };
  work.columns == 64 ? finish.template operator()<64>() : finish.template operator()<128>();
}

}  // namespace jaxggml::cuda
