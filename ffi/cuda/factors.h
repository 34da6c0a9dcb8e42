#pragma once

namespace jaxggml::cuda {

// The type of the numbers that the tensor cores multiply.
enum class Factors { kBfloat, kHalf, kFp8 };

}  // namespace jaxggml::cuda
