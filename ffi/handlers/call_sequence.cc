// A sequence holds several calls, whose buffers are parts of its own.
//
// Its attributes "0", "1" and so on are sets of steps' attributes, each with the operation's
// `name`. A model's layers share them, which keeps them in the cache. The integers in `layouts` say
// how many steps there are, and for each: which set it has, how many operands and then each
// operand, how many results and then each result. A buffer is given by its home (one of the
// sequence's operands, or past those, one of its results), its offset there, its type, its rank and
// its axes. What an earlier step writes has a result for its home.
#include <span>

#include "handlers/buffers.h"

namespace jaxggml {
namespace {

class Layouts {
 public:
  explicit Layouts(ffi::Span<const int64_t> numbers) : left_(numbers.begin(), numbers.size()) {}

  bool empty() const { return left_.empty(); }
  int64_t next() { return *take(1); }

  // Of things that take a number or more each.
  size_t count() {
    const uint64_t count = next();
    require(count <= left_.size(), "the steps' layouts end too soon");
    return count;
  }

  XLA_FFI_Buffer next_part_of(const ffi::AnyBuffer& home) {
    const uint64_t offset = next();
    XLA_FFI_Buffer part{.struct_size = XLA_FFI_Buffer_STRUCT_SIZE, .dtype = next_type()};
    part.rank = next();
    part.dims = const_cast<int64_t*>(take(part.rank));
    uint64_t bytes = ffi::ByteWidth(ffi::DataType(part.dtype));
    for (int64_t i = 0; i < part.rank; ++i) {
      require(part.dims[i] >= 0 && !__builtin_mul_overflow(bytes, part.dims[i], &bytes),
              "a step's buffer has a bad shape");
    }
    require(offset % 16 == 0 && offset <= home.size_bytes() && bytes <= home.size_bytes() - offset,
            "a step's buffer lies outside its home");
    part.data = static_cast<uint8_t*>(home.untyped_data()) + offset;
    return part;
  }

 private:
  const int64_t* take(uint64_t count) {
    require(count <= left_.size(), "the steps' layouts end too soon");
    return std::exchange(left_, left_.subspan(count)).data();
  }

  XLA_FFI_DataType next_type() {
    constexpr ffi::DataType kTypes[] = {ffi::PRED, ffi::U8,   ffi::S32,     ffi::F32,
                                        ffi::F16,  ffi::BF16, ffi::F8E4M3FN};
    const uint64_t index = next();
    require(index < std::size(kTypes), "a step's buffer has an unknown type");
    return static_cast<XLA_FFI_DataType>(kTypes[index]);
  }

  std::span<const int64_t> left_;
};

}  // namespace

Sequence Call::sequence() {
  Layouts layouts(attribute<ffi::Span<const int64_t>>("layouts"));
  Sequence steps;
  const size_t count = layouts.count();
  steps.reserve(count);
  while (steps.size() < count) {
    Call call(attribute<ffi::Dictionary>(std::to_string(layouts.next())));
    const size_t operands = layouts.count();
    call.operands_.reserve(operands), call.written_.reserve(operands);
    for (size_t left = operands; left > 0; --left) {
      const size_t home = layouts.next();
      const bool written = home >= operands_.size();
      call.operands_.push_back(
          layouts.next_part_of(written ? result(home - operands_.size()) : operand(home)));
      if (written) call.written_.push_back(call.operands_.back().data);
    }
    for (size_t left = layouts.count(); left > 0; --left) {
      call.results_.push_back(layouts.next_part_of(result(layouts.next() - operands_.size())));
    }

    const auto name = call.attribute<std::string_view>("name");
    const size_t before = steps.size();
    for_each_parser([&](auto parser) {
      if (parser.name != name) return;
      const Step::Problem problem = (call.*parser.kParse)();
      copies_.insert(copies_.end(), call.copies_.begin(), call.copies_.end());
      steps.push_back({std::move(call), problem});
    });
    require(steps.size() > before, "a step names no operation");
  }
  require(layouts.empty(), "the layouts go on past the last step");
  return steps;
}

bool Call::only_written(std::initializer_list<const void*> operands) const {
  // By count, since one buffer may also be a second operand.
  return std::ranges::all_of(written_, [&](const void* written) {
    return std::ranges::count(written_, written) <= std::ranges::count(operands, written);
  });
}

std::vector<Product> joinable(std::span<const Step> steps,
                              bool (*can_join)(std::span<const Product>, const Call& last)) {
  std::vector<Product> products;
  for (const auto& [call, problem] : steps) {
    const auto* product = std::get_if<Product>(&problem);
    if (!product || !call.only_written({product->x.data})) break;
    products.push_back(*product);
    if (can_join(products, call)) continue;
    products.pop_back();
    break;
  }
  return products;
}

}  // namespace jaxggml
