// What the kernels are asked to do, as plain structs that know nothing of XLA.
#pragma once

#include "core/glu.h"
#include "core/numeric.h"

namespace jaxggml {

inline constexpr int kScaleTileLog2 = 7;

// One factor per matrix, per row or per 128x128 tile: float32[matrices, rows, columns].
struct Scale {
  const float* data = nullptr;
  int32_t rows = 1;
  int32_t columns = 1;
  int32_t row_shift = 0;

  JAXGGML_FN const float* at(int64_t matrix, int32_t row) const {
    return data + (matrix * rows + (row >> row_shift)) * columns;
  }

  // The factor of a whole row. Tiles cut across rows, so the dot product applies those.
  JAXGGML_FN float of_row(int64_t matrix, int32_t row) const {
    return data && columns == 1 ? *at(matrix, row) : 1;
  }

  JAXGGML_FN const float* tiles_of_row(int64_t matrix, int32_t row) const {
    return columns > 1 ? at(matrix, row) : nullptr;
  }
};

// What turns a row's dot product into its result.
struct RowTerms {
  float factor = 1;
  float bias = 0;

  JAXGGML_FN float operator()(float sum) const { return sum * factor + bias; }
};

// `count` matrices of `rows` by `columns` values, in the format whose ggml id is `type`.
struct Stack {
  const uint8_t* data = nullptr;
  int32_t type = 0;
  int32_t count = 0;
  int32_t rows = 0;
  int32_t columns = 0;
  int32_t row_bytes = 0;
  int32_t pitch_rows = 0;  // From one matrix to the next: twice `rows` if merged with another.
  Scale scale;
  InputFloats bias;

  JAXGGML_FN const uint8_t* row(int64_t matrix, int64_t row) const {
    return data + (matrix * pitch_rows + row) * row_bytes;
  }

  JAXGGML_FN RowTerms terms(int64_t matrix, int32_t row) const {
    return {scale.of_row(matrix, row), bias.data ? bias[matrix * pitch_rows + row] : 0};
  }

  // From the first row to the end of the last.
  int64_t spanned_rows() const { return int64_t{count - 1} * pitch_rows + rows; }
};

// RMS normalization: a row times `gain`, over the root of its mean square.
struct Norm {
  InputFloats gain;  // Without data if there is none.
  float epsilon = 0;

  JAXGGML_FN float factor(float sum_of_squares, uint32_t count) const {
    return inverse_root(quotient(sum_of_squares, count) + epsilon);
  }
};

// A skip connection: the result is multiplied by `factor`, then added to `values`.
struct Residual {
  InputFloats values;  // In the result's shape. Without data if there is none.
  float factor = 1;

  // A value that is not widened yet. It is a type of its own so that no float converts to it.
  enum class Bits : uint32_t {};

  // Without values, minus zero, which changes no result.
  JAXGGML_FN Bits at(int64_t index) const {
    return Bits{values.data ? values.bits(index) : 1u << 31};
  }

  JAXGGML_FN float add(Bits bits, float result) const {
    return values.widen(uint32_t(bits)) + factor * result;
  }
};

// What becomes of a product h that has no gate: h itself, glu(h, 1) or glu(h, h).
enum class Activation : int32_t { kNone, kPlain, kTimesItself };

// mul_mat and mul_mat_id. A job multiplies one row of `x` by one matrix, into its row of `out`.
// Jobs come in sets: the tokens of one matrix or, with `ids`, the experts of one token.
struct Product {
  Stack up;
  Stack gate;  // Without data if there is no GLU.
  Glu glu;
  Activation activation = Activation::kNone;  // Only without a gate.
  InputFloats x;
  Norm norm;          // Of `x`.
  Residual residual;  // Not with `ids`.
  OutputFloats out;
  const int32_t* ids = nullptr;
  uint32_t jobs = 0;
  FastDivisor set_size;
  bool input_per_set = false;  // Otherwise each job has its own row of `x`.
  bool exact = false;          // Whether the activations must stay unrounded.

  // The job's matrix, or -1 if its id is out of range.
  JAXGGML_FN int32_t matrix_of(uint32_t job) const {
    if (!ids) return set_size.divmod(job).quotient;
    return static_cast<uint32_t>(ids[job]) < static_cast<uint32_t>(up.count) ? ids[job] : -1;
  }

  constexpr bool has_terms() const {
    return up.scale.data || up.bias.data || gate.scale.data || gate.bias.data;
  }

  JAXGGML_FN uint32_t input_of(uint32_t job) const {
    return input_per_set ? set_size.divmod(job).quotient : job;
  }
};

// moe. `hidden` writes the activations of `down`, whose results are weighed and added by token.
struct ExpertBlock {
  Product hidden;
  Product down;
  InputFloats weights;
  // The shared expert's products have no jobs if there is none, or if earlier steps computed it.
  Product shared_hidden;
  Product shared_down;
  InputFloats shared_result;  // Optional, and so is the weight.
  InputFloats shared_weight;
  bool shared_sigmoid = false;  // Whether the weight is the sigmoid of what is given.
  Residual residual;
  OutputFloats out;
  uint32_t tokens = 0;

  // In two steps, as with InputFloats.
  JAXGGML_FN uint32_t shared_weight_bits(uint32_t token) const {
    return shared_weight.data ? shared_weight.bits(token) : 0;
  }

  JAXGGML_FN float shared_weight_from(uint32_t bits) const {
    const float given = shared_weight.data ? shared_weight.widen(bits) : 1;
    return shared_sigmoid ? quotient(1, 1 + expf(-given)) : given;
  }
};

// rms_norm.
struct Normalizing {
  InputFloats x;
  Norm norm;
  InputFloats gate;  // Optional: its SiLU multiplies the result, before the residual is added.
  Residual residual;
  OutputFloats out;
  uint32_t rows = 0;
  uint32_t columns = 0;
};

// route.
struct Routing {
  InputFloats logits;
  InputFloats bias;            // Optional.
  const bool* real = nullptr;  // Optional: a token that is not gets ids of -1.
  OutputFloats weights;
  int32_t* ids = nullptr;
  uint32_t tokens = 0;
  uint32_t experts = 0;
  uint32_t used = 0;
  uint32_t groups = 1;
  uint32_t top_groups = 1;
  bool two_per_group = false;  // Whether a group's second best score counts too.
  bool sigmoid = false;
  bool normalize = false;
  float scale = 1;

  JAXGGML_FN bool is_real(int64_t token) const { return !real || real[token]; }

  // What it takes to route one token.
  size_t scratch_words() const { return size_t{experts} + groups + used; }
};

// fp8_matmul. An activation stands for an FP8 value times its token's scale.
struct Fp8Activations {
  const float* scales = nullptr;  // Without them, each token's peak is mapped to FP8's largest.
  bool scale_per_token = false;
  bool rounded = false;  // Whether `x` holds the FP8 values already, whatever its type says.
};

struct Fp8Product : Product {
  Fp8Activations activations;
};

// Uninitialised scratch memory.
struct Workspace {
  uint8_t* data = nullptr;
  size_t bytes = 0;
};

// dequantize and get_rows: decodes `count` rows, numbered through the whole stack.
struct Decoding {
  Stack stack;
  const int32_t* ids = nullptr;  // Without it, every row in order.
  int64_t count = 0;
  OutputFloats out;

  // The source of output row `i`, or -1 if its id is out of range.
  JAXGGML_FN int64_t source_of(int64_t i) const {
    if (!ids) return i;
    return ids[i] >= 0 && ids[i] < int64_t{stack.count} * stack.rows ? ids[i] : -1;
  }

  JAXGGML_FN float factor_of(int64_t source) const {
    return stack.scale.data ? stack.scale.of_row(source / stack.rows, source % stack.rows) : 1;
  }
};

// quantize and set_rows: encodes `count` rows of `x`, in pieces of up to 32 values.
//
// For set_rows, `x` is [sets, writes, inner, columns] and `out` is [sets, capacity, inner, row].
struct Encoding {
  InputFloats x;
  uint8_t* out = nullptr;
  int32_t type = 0;
  uint32_t count = 0;
  int64_t columns = 0;
  int64_t row_bytes = 0;
  FastDivisor pieces;       // Of one row. All rows together have fewer than 2^31.
  Scale scale;              // Of `out`. It divides the values.
  FastDivisor matrix_rows;  // Of `out`.

  const int32_t* ids = nullptr;  // [lists, writes]. Without it, every row goes to its own place.
  uint32_t lists = 0;            // One for each set, or one for all.
  uint32_t capacity = 0;
  FastDivisor writes, inner;

  struct Write {
    uint32_t entry;      // Its place in `ids`.
    uint32_t later;      // How many ids follow in its list.
    uint32_t first_row;  // Where id 0 would put it.
  };

  JAXGGML_FN Write write_of(uint32_t row) const {
    const auto [slab, offset] = inner.divmod(row);
    const auto [set, index] = writes.divmod(slab);
    return {lists > 1 ? slab : index, writes.count - 1 - index,
            set * capacity * inner.count + offset};
  }

  JAXGGML_FN bool in_range(int32_t id) const { return static_cast<uint32_t>(id) < capacity; }

  JAXGGML_FN uint32_t target_of(Write write, int32_t id) const {
    return write.first_row + id * inner.count;
  }

  JAXGGML_FN float factor_of(uint32_t target, int64_t column) const {
    const auto [matrix, row] = matrix_rows.divmod(target);
    return scale.at(matrix, row)[scale.columns > 1 ? column >> kScaleTileLog2 : 0];
  }
};

}  // namespace jaxggml
