#include "plan/reader.h"

#include <algorithm>

#include "ops/blocks.h"

namespace jaxggml {
namespace {

constexpr int64_t kShapeOfBuffer = -1;
constexpr int64_t kMostArrays = 1 << 10;
constexpr int64_t kMostElements = int64_t{1} << 56;

int64_t product_of(Words shape) {
  int64_t count = 1;
  for (const int64_t size : shape) {
    require(size > 0, "operands must not be empty");
    require(size <= kMostElements / count, "an array is too large");
    count *= size;
  }
  return count;
}

bool holds(Kind kind, Element type) {
  const bool floats = type == Element::kF32 || type == Element::kF16 || type == Element::kBF16;
  switch (kind) {
    case Kind::kFloats:
      return floats;
    case Kind::kFloatsOrFp8:
      return floats || type == Element::kF8E4M3;
    case Kind::kFloat32:
    case Kind::kScale:
      return type == Element::kF32;
    case Kind::kInt32:
      return type == Element::kInt32;
    case Kind::kBool:
      return type == Element::kBool;
    default:
      return true;
  }
}

std::vector<Array> read_arrays(WordReader& words, const std::vector<Buffer>* buffers) {
  std::vector<Array> arrays(words.next_up_to(kMostArrays));
  for (Array& array : arrays) {
    array.buffer = words.next_up_to(buffers ? int64_t(buffers->size()) - 1 : 0);
    array.offset = words.next_up_to(kMostElements);
    array.type = Element(words.next_up_to(int(Element::kCount) - 1));
    const int64_t rank = words.next();
    array.shape = buffers && rank == kShapeOfBuffer ? Words((*buffers)[array.buffer].shape)
                                                    : words.take(rank);
    array.count = product_of(array.shape);
    require(!buffers || (array.offset % 16 == 0 &&
                         array.offset + array.bytes() <= (*buffers)[array.buffer].bytes),
            "an array lies outside its buffer");
  }
  return arrays;
}

}  // namespace

StepReader::StepReader(const Attributes& attributes, WordReader& words,
                       const std::vector<Buffer>* buffers, int32_t first_result)
    : attributes_(attributes),
      arrays_(read_arrays(words, buffers)),
      list_(words.take(words.next())),
      first_result_(first_result) {}

void StepReader::check(bool condition, const std::string& name, const char* fault) {
  if (!condition) throw std::invalid_argument(name + " " + fault);
}

Array StepReader::take(const std::string& name, Kind kind, int flags) {
  if (flags & kOptional && !attributes_.contains(name + "_at")) return {};
  const uint64_t position = get<int64_t>(name + "_at");
  check(position < arrays_.size(), name, "is missing");
  const Array& array = arrays_[position];
  check(holds(kind, array.type), name, "has the wrong type");
  return array;
}

void StepReader::operand(const std::string& name, Array& array, Kind kind, Axes axes, int flags) {
  array = take(name, kind, flags);
  if (!array) return;
  if (array.buffer >= first_result_ && !(flags & kActivation)) can_read_ahead_ = false;
  if (kind == Kind::kAny || kind == Kind::kScale || kind == Kind::kBlocks) return;
  labelled_.push_back({name, array.shape, array.shape.empty() ? 1 : array.shape.back(), axes});
}

void StepReader::operand(const std::string& name, Blocks& blocks, Kind kind, Axes axes, int flags) {
  operand(name, blocks.data, kind, {}, flags);
  if (!blocks) return;
  read_blocks(name, blocks, axes);
  operand(name + "_scale", blocks.scale, Kind::kScale, {}, kOptional);
  operand(name + "_bias", blocks.bias, Kind::kAny, {}, kOptional);
  check(!blocks.bias || (holds(Kind::kFloats, blocks.bias.type) &&
                         blocks.bias.count == blocks.matrices * blocks.rows),
        name, "must have a bias of one float for each row");
}

void StepReader::operand(const std::string& name, std::vector<Array>& list, Kind kind, Axes axes,
                         int flags) {
  while (attributes_.contains(name + "_" + std::to_string(list.size()) + "_at")) {
    const std::string own = name + "_" + std::to_string(list.size());
    operand(own, list.emplace_back(), kind, axes, flags);
  }
}

void StepReader::result(const std::string& name, Array& array, Kind kind, Axes axes, int flags) {
  operand(name, array, kind, axes, flags | kActivation);
  check(!array || array.buffer >= first_result_, name, "must lie in a result of the call");
}

void StepReader::result(const std::string& name, Blocks& blocks, Kind kind, Axes axes, int flags) {
  result(name, blocks.data, kind, {}, flags);
  read_blocks(name, blocks, axes);
}

void StepReader::update(const std::string& name, Array& array, const Array& before, int flags) {
  result(name, array, Kind::kAny, {}, flags);
  if (!before) return;
  check(array.type == before.type && std::ranges::equal(array.shape, before.shape), name,
        "must have the type and shape of what it updates");
  updates_.emplace_back(before, array);
}

void StepReader::update(const std::string& name, Array& array, const Blocks& before, int flags) {
  update(name, array, before.data, flags);
}

void StepReader::read_blocks(const std::string& name, Blocks& blocks, Axes axes) {
  const Words shape = blocks.data.shape;
  check(!shape.empty(), name, "must have an axis");
  const int64_t type = get<int64_t>(name + "_type");
  const BlockSize block = block_size(type);
  blocks.type = type;
  blocks.row_bytes = shape.back() * bytes_of(blocks.data.type);
  check(blocks.row_bytes % block.bytes == 0, name, "must have rows of whole blocks");
  blocks.columns = blocks.row_bytes / block.bytes * block.values;
  blocks.rows = shape.size() > 1 ? shape[shape.size() - 2] : 1;
  blocks.matrices = blocks.data.count / shape.back() / blocks.rows;
  labelled_.push_back({name, shape, blocks.columns, axes});
}

// Holds either the axes that broadcast or the others against their labels. The first array to have
// a label sets its size, unless it may only be broadcasting.
void StepReader::match(const Labelled& array, bool broadcasting_axes) {
  size_t rank = 0;
  const Size* fresh = nullptr;  // A variadic label whose rank this array tells.
  for (const Axis& axis : array.axes) {
    if (axis.variadic && !ranks_.contains(axis.size)) {
      fresh = axis.size;
    } else {
      rank += axis.variadic ? ranks_[axis.size] : 1;
    }
  }
  check(fresh ? array.shape.size() >= rank : array.shape.size() == rank, array.name,
        "has the wrong rank");
  if (fresh) ranks_[fresh] = array.shape.size() - rank;

  WordReader shape(array.shape);
  for (const Axis& axis : array.axes) {
    const Words own = shape.take(axis.variadic ? ranks_[axis.size] : 1);
    if (axis.broadcasts != broadcasting_axes) continue;
    const bool is_columns = &axis == &array.axes.back() && !axis.variadic;
    const int64_t count = is_columns ? array.columns : product_of(own);
    const bool tells_size = axis.variadic || !axis.broadcasts || count != 1;
    if (axis.size && !axis.size->is_known && tells_size) *axis.size = {count, own, true};
    const auto fits = [&](int64_t a, int64_t b) { return a == b || (axis.broadcasts && a == 1); };
    check(axis.variadic ? std::ranges::equal(own, axis.size->axes, fits)
                        : fits(count, axis.size ? axis.size->count : 1),
          array.name, "has a shape that does not fit the other arrays");
  }
}

void StepReader::finish() {
  for (const bool broadcasting_axes : {false, true}) {
    for (const Labelled& array : labelled_) match(array, broadcasting_axes);
  }
  for (const auto& [label, size, most] : limits_) check(*size <= most, label, "is too large");
}

}  // namespace jaxggml
