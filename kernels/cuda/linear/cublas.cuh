// The one cuBLAS call that we use.
#pragma once

#include "kernels.h"

namespace gk {

constexpr size_t CUBLAS_WORKSPACE_BYTES = 32 << 20; // what NVIDIA recommends for Hopper

// out[rows, n] = alpha x[rows, k] weight[n, k]^T + beta out.
struct Gemm {
    void *out;
    const void *x, *weight;
    void *workspace;
    int rows, n, k, out_stride;
    gk_dtype dtype, out_dtype;
    float alpha, beta;
};

gk_status cublas_gemm(gk_context *ctx, const Gemm &gemm);

} // namespace gk
