#pragma once

#include <cstddef>
#include <memory>

#include "core/numeric.h"

namespace jaxggml::cpu {

// Equal pieces of uninitialised memory, which share no cache line.
template <class T>
class Pieces {
 public:
  Pieces(int64_t count, int64_t size)
      : lines_each_(ceil_div<int64_t>(size * sizeof(T), sizeof(Line))),
        lines_(new Line[count * lines_each_]) {}

  T* operator[](int64_t piece) { return reinterpret_cast<T*>(&lines_[piece * lines_each_]); }

 private:
  struct alignas(64) Line {
    std::byte bytes[64];
  };

  int64_t lines_each_;
  std::unique_ptr<Line[]> lines_;
};

}  // namespace jaxggml::cpu
