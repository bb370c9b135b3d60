// The one cuBLAS call that we use.
#pragma once

#include "training.h"

namespace gk {

constexpr size_t CUBLAS_WORKSPACE_BYTES = 32 << 20; // what NVIDIA recommends for Hopper

gk_status cublas_gemm(gk_context *ctx, const gk_multiply_params *p);

} // namespace gk
