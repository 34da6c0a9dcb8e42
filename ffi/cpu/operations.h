// The operations on CPU. They throw std::bad_alloc if their scratch does not fit.
#pragma once

#include <span>

#include "core/attention.h"
#include "core/problems.h"
#include "core/rope_store.h"
#include "core/soft_max.h"
#include "cpu/kernels.h"
#include "cpu/workers.h"

namespace jaxggml::cpu {

// None of the products may read what another writes.
void multiply(std::span<const Product> products, const Kernels& kernels, const Workers& workers);

void moe(const ExpertBlock& block, const Kernels& kernels, const Workers& workers);
void attend(const Attention& attention, const Kernels& kernels, const Workers& workers);
void soft_max(const SoftMax& problem, const Kernels& kernels, const Workers& workers);
void route(const Routing& routing, const Workers& workers);
void rms_norm(const Normalizing& problem, const Kernels& kernels, const Workers& workers);
void normalize_row(InputFloats x, const Norm& norm, int64_t columns, OutputFloats out);
void rope_store(const RopeStore& problem, const Workers& workers);
void decode(const Decoding& decoding, const Kernels& kernels, const Workers& workers);
void encode(const Encoding& encoding, const Workers& workers);
void quantize(const Encoding& encoding, const Kernels& kernels, const Workers& workers);
void quantize_by_search(const Search& search, const Kernels& kernels, const Workers& workers);

}  // namespace jaxggml::cpu
