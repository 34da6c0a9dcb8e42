// Decides how the matvec kernel divides its work.
#pragma once

#include "cuda/card.h"
#include "cuda/matvec/pass.h"

namespace jaxggml::cuda {

struct MatvecLaunch {
  MatvecPass pass;
  int slices;  // Thread blocks per job.
  int warps;
  int shared_bytes;
};

// The columns per pass: all of them, if their staged activations fit half of shared memory.
int columns_per_pass(int columns, const MatvecKernel& kernel, const Card& card);

MatvecLaunch plan_matvec(const Product& product, int first_column, int columns,
                         const MatvecKernel& kernel, const Card& card);

}  // namespace jaxggml::cuda
