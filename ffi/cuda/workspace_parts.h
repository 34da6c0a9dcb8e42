// Hands out parts of a workspace. Over none, it only counts, so the same code can also size one.
#pragma once

#include <utility>

#include "core/numeric.h"

namespace jaxggml::cuda {

class WorkspaceParts {
 public:
  explicit WorkspaceParts(const void* start) : start_(reinterpret_cast<uintptr_t>(start)) {}

  uint8_t* take(size_t wanted) {
    const size_t offset = std::exchange(bytes_, bytes_ + round_up<size_t>(wanted, 256));
    return reinterpret_cast<uint8_t*>(start_ + offset);
  }

  size_t bytes() const { return bytes_; }

 private:
  const uintptr_t start_;
  size_t bytes_ = 0;
};

}  // namespace jaxggml::cuda
