// The one cuBLAS call that we use.
#pragma once

#include "kernels.h"

namespace gk {

constexpr size_t CUBLAS_WORKSPACE_BYTES = 32 << 20; // what NVIDIA recommends for Hopper

// out[rows, n] = x[rows, k] weight[n, k]^T, or += if `accumulate`.
struct Gemm {
    void *out;
    const void *x, *weight;
    void *workspace;
    int rows, n, k, out_stride;
    gk_dtype dtype, out_dtype;
    bool accumulate;
};

gk_status cublas_gemm(gk_context *ctx, const Gemm &gemm);

} // namespace gk
