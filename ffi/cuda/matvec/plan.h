// Decides how the matvec kernel divides its work.
#pragma once

#include "cuda/card.h"
#include "cuda/matvec/pass.h"

namespace jaxggml::cuda {

struct MatvecLaunch {
  MatvecPass pass;
  int warps;
  int shared_bytes;
};

uint32_t batches_of(const Product& product, int tokens);

// The columns per pass: all of them, if their staged activations fit half of shared memory.
int columns_per_pass(int columns, const MatvecKernel& kernel, const Card& card);

// What comes before and after a launch in its call.
struct Surroundings {
  Start start;
  const Product* next;      // May be null.
  bool is_rounded = false;  // Whether the kernel before rounds the activations.
};

MatvecLaunch plan_matvec(const Product& product, int first_column, int columns,
                         const MatvecKernel& kernel, Surroundings around, const Card& card);

struct JointLaunch {
  JointPasses joint;
  LaunchShape shape;
};

// Divides the multiprocessors among products of one pass each, in batches of up to `tokens`.
JointLaunch plan_joint_matvec(std::span<const Product> products, int tokens, Surroundings around,
                              const Card& card);

}  // namespace jaxggml::cuda
