// What the two routes for gk_linear_params share.
#pragma once

#include "common.cuh"

namespace gk {

// Columns of `out`.
__host__ __device__ inline int output_width(const gk_linear_params &p) {
    if (p.kind != GK_LINEAR_CONCAT) return p.matrices[0].n;
    return p.matrices[0].n + (p.count > 1 ? p.matrices[1].n : 0) + (p.count > 2 ? p.matrices[2].n : 0);
}

// A column of the matrices laid side by side.
template <typename T> struct Column {
    const T *weights, *adapter, *bias;

    __device__ __forceinline__ Column(const gk_linear_params &p, int column) {
        gk_matrix matrix = p.matrices[0];
        if (column >= matrix.n) column -= matrix.n, matrix = p.matrices[1];
        if (column >= matrix.n) column -= matrix.n, matrix = p.matrices[2];
        weights = static_cast<const T *>(matrix.weight) + static_cast<int64_t>(column) * p.k;
        adapter = static_cast<const T *>(matrix.adapter) + static_cast<int64_t>(column) * p.rank;
        bias = matrix.bias ? static_cast<const T *>(matrix.bias) + column : nullptr;
    }

    __device__ __forceinline__ float offset() const { return bias ? static_cast<float>(*bias) : 0.0F; }
};

// Rounds where the trainer's MLP does, so that the two err alike and their log-probs stay close.
template <typename T> __device__ __forceinline__ float swiglu(float gate, float up) {
    float2 inputs = unpack2<T>(pack2<T>(gate, up));
    return static_cast<float>(static_cast<T>(__fdividef(inputs.x, 1 + __expf(-inputs.x)))) * inputs.y;
}

// Runs the product in one launch of our own kernel, if it is small enough for that to beat cuBLAS.
gk_status try_small_linear(gk_context *ctx, const gk_linear_params &p, bool *done);

} // namespace gk
