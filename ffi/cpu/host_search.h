// The searches as a Python function, which programs on other platforms call back.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>

#include <system_error>
#include <thread>

#include "cpu/operations.h"
#include "ops/conversions.h"

namespace jaxggml {

template <class T>
using HostMatrix =
    nanobind::ndarray<T, nanobind::ndim<2>, nanobind::c_contig, nanobind::device::cpu>;

// XLA lends no thread pool to a callback.
inline cpu::Workers own_workers() {
  return {std::thread::hardware_concurrency(), [](std::function<void()> task) {
            try {
              std::thread(std::move(task)).detach();
            } catch (const std::system_error&) {
              // The other threads take its tasks.
            }
          }};
}

inline void define_host_search(nanobind::module_& module, const cpu::Kernels& kernels) {
  const auto run = [&kernels](int32_t type, HostMatrix<uint8_t> out, HostMatrix<const float> x,
                              std::optional<HostMatrix<const float>> importance) {
    Search search = search_of(type, {x.data()}, x.size(), x.shape(1), out.data(), out.size());
    if (importance) weigh(search, importance->data(), importance->size(), importance->shape(1));
    const nanobind::gil_scoped_release unlocked;
    cpu::quantize_by_search(search, kernels, own_workers());
  };
  using nanobind::arg;
  module.def("search", run, arg("type"), arg("out").noconvert(), arg("x"),
             arg("importance") = nanobind::none());
}

}  // namespace jaxggml
