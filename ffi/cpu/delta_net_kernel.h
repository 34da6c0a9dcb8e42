// gated_delta_net for one head of one sequence. Part of kernels.cc.
//
// Token i adds k[i] · d[i]ᵀ to the state S, where d[i] is its *correction*. So within a chunk, what
// any vector x reads from the state is what it reads from the chunk's first state, plus
// (x · k[j]) d[j] for each earlier token j, each term times the decays since. A chunk thus needs
// one matrix product to read S with all its keys and queries, and one to write it.
#pragma once

#include "cpu/float_rows.h"
#include "cpu/recurrent_scratch.h"

namespace jaxggml::cpu::inline JAXGGML_TARGET {

class DeltaHead {
 public:
  DeltaHead(const DeltaNet& net, uint32_t head, float* scratch)
      : net_(net), at_(net), head_(head), scratch_(scratch) {}

  void run(uint32_t sequence) {
    const int64_t rows = net_.k.columns, columns = net_.v.columns;
    net_.layout.for_padding_of(sequence, [&](TokenRange padding) {
      for (uint32_t token = padding.first; token < padding.end(); ++token) {
        clear_row(net_.out, net_.out_at(token, head_), columns);
      }
    });
    const TokenRange tokens = net_.layout.live(sequence);
    if (tokens.count == 0) return;

    const Rows<float> stored{net_.state_of(sequence, head_), columns};
    const bool in_place = stored.data && columns == at_.value_pitch;
    const Rows<float> state = in_place ? stored : rows_at(at_.state, at_.value_pitch);
    if (!in_place) memset(state.data, 0, rows * state.pitch * sizeof(float));
    const auto copy = [&](Rows<float> to, Rows<float> from) {
      for (int row = 0; row < rows; ++row) memcpy(to[row], from[row], columns * sizeof(float));
    };
    if (!in_place && stored.data) copy(state, stored);
    if (net_.k.norm.gain.data) widen_row(net_.k.norm.gain, 0, rows, gains(0));
    if (net_.q.norm.gain.data) widen_row(net_.q.norm.gain, 0, rows, gains(1));
    for (uint32_t first = tokens.first; first < tokens.end(); first += kDeltaChunk) {
      const uint32_t left = tokens.end() - first;
      advance(state, first, left < kDeltaChunk ? left : kDeltaChunk);
    }
    if (!in_place && stored.data) copy(stored, state);
  }

 private:
  JAXGGML_FN Rows<float> rows_at(int64_t offset, int64_t pitch) const {
    return {scratch_ + offset, pitch};
  }

  JAXGGML_FN float* gains(int which) const { return scratch_ + at_.gains + which * at_.key_pitch; }

  void load_probe(const TokenHeads& heads, uint32_t token, const float* gains, float factor,
                  float* to) const {
    const int64_t pitch = at_.key_pitch;
    memset(to + pitch - DeltaScratch::kPadding, 0, DeltaScratch::kPadding * sizeof(float));
    widen_row(heads.x, heads.at(token, net_.key_head_of(head_)), heads.columns, to);
    if (heads.norm.gain.data) {
      Floats squares = {};
      for (int i = 0; i < pitch; i += kWidth)
        squares += load<Floats>(to + i) * load<Floats>(to + i);
      factor *= heads.norm.factor(total(squares), heads.columns);
      for (int64_t i = 0; i < heads.columns; ++i) to[i] *= factor * gains[i];
    } else if (factor != 1) {
      for (int64_t i = 0; i < heads.columns; ++i) to[i] *= factor;
    }
  }

  void advance(Rows<float> state, uint32_t first, int count) const {
    const int depth = net_.k.columns, width = at_.value_pitch;
    // The probes are the keys, then the queries. Each has its reading of the state, and its overlap
    // with each key.
    const Rows<float> probes = rows_at(at_.probes, at_.key_pitch);
    const Rows<float> readings = rows_at(at_.readings, width);
    float overlaps[2 * kDeltaChunk][kDeltaChunk];
    for (int i = 0; i < count; ++i) {
      load_probe(net_.k, first + i, gains(0), 1, probes[i]);
      load_probe(net_.q, first + i, gains(1), net_.scale, probes[count + i]);
    }
    multiply_by_columns(probes, state, readings, 2 * count, width, depth);
    multiply_by_rows(probes, probes, {overlaps[0], kDeltaChunk}, 2 * count, (count + 3) & -4,
                     probes.pitch);

    // The decays up to the current token: of the first state, and of each token's correction.
    float kept = 1, fading[kDeltaChunk];
    // Adds the first `known` corrections, which have taken the place of their keys' readings.
    const auto complete = [&](int probe, int known) {
      for (int j = 0; j < known; ++j) overlaps[probe][j] *= fading[j];
      multiply_by_columns({overlaps[probe], 0}, readings, readings.from(probe, 0), 1, width, known,
                          &kept);
    };
    float* values = scratch_ + at_.values;
    for (int i = 0; i < count; ++i) {
      const int64_t gate = net_.gate_at(first + i, head_);
      const float decay = expf(net_.log_decay(net_.g[gate], net_.g_gain_of(head_)));
      const float beta = net_.strength(net_.beta[gate]);
      kept *= decay, fading[i] = 1;
      for (int j = 0; j < i; ++j) fading[j] *= decay;
      complete(i, i);
      widen_row(net_.v.x, net_.v.at(first + i, head_), net_.v.columns, values);
      for (int64_t c = 0; c < net_.v.columns; ++c)
        readings[i][c] = beta * (values[c] - readings[i][c]);
      complete(count + i, i + 1);
      narrow_row(readings[count + i], net_.v.columns, net_.out, net_.out_at(first + i, head_));
    }

    const Rows<float> fading_keys = rows_at(at_.fading_keys, count);
    float* decays = scratch_ + at_.decays;
    for (int j = 0; j < count; ++j) {
      for (int row = 0; row < depth; ++row) fading_keys[row][j] = fading[j] * probes[j][row];
    }
    for (int row = 0; row < depth; ++row) decays[row] = kept;
    multiply_by_columns(fading_keys, readings, state, depth, width, count, decays);
  }

  const DeltaNet& net_;
  const DeltaScratch at_;
  const uint32_t head_;
  float* const scratch_;
};

inline void delta_net_head(const DeltaNet& net, uint32_t sequence, uint32_t head, float* scratch) {
  DeltaHead(net, head, scratch).run(sequence);
}

}  // namespace jaxggml::cpu::inline JAXGGML_TARGET
