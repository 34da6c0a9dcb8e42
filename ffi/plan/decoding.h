// Copies what a plan needs out of XLA's call frame.
#pragma once

#include "plan/plan.h"
#include "xla/ffi/api/ffi.h"

namespace jaxggml {

namespace ffi = xla::ffi;

// The call's operands, then its results.
std::vector<ffi::AnyBuffer> buffers_of(ffi::RemainingArgs operands, ffi::RemainingRets results);

// Refuses a program that another version of the package exported.
EncodedPlan decode_plan(ffi::Dictionary attributes, std::span<const ffi::AnyBuffer> buffers,
                        size_t operands);

}  // namespace jaxggml
