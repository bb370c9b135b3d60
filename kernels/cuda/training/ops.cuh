// The CUDA back end's training ops, as training.h defines them, and what they share.
#pragma once

#include "cuda/common.cuh"
#include "training.h"

namespace gk {

gk_status convert(gk_context *ctx, const gk_move *moves, int32_t count, gk_dtype dtype);
gk_status sum_rows(gk_context *ctx, const gk_sum_rows_params *p);
gk_status norm_backward(gk_context *ctx, const gk_norm_backward_params *p);
gk_status branch_backward(gk_context *ctx, const gk_branch_backward_params *p);
gk_status rotate_forward(gk_context *ctx, const gk_rotate_params *p);
gk_status rotate_backward(gk_context *ctx, const gk_rotate_params *p);
gk_status gate_forward(gk_context *ctx, const gk_gate_params *p);
gk_status gate_backward(gk_context *ctx, const gk_gate_params *p);
gk_status dropout(gk_context *ctx, const gk_dropout_params *p);
size_t raise_backward_scratch(const gk_context *ctx, const gk_raise_backward_params *p);
gk_status raise_backward(gk_context *ctx, const gk_raise_backward_params *p);
bool fuses(const gk_context *ctx, const gk_product_params *p);
gk_status product(gk_context *ctx, const gk_product_params *p);

// out [columns] = the sum of the rows of `parts`, which blocks of an earlier kernel wrote.
gk_status sum_parts(gk_context *ctx, float *out, const float *parts, int rows, int columns);
// Ends a GK_FINISH_LOGPROB product whose tiles had this many columns.
gk_status merge_tiles(gk_context *ctx, const gk_product_params &p, int tile_columns);

template <typename T> __device__ __forceinline__ T *row_at(const gk_array &array, int64_t row) {
    return static_cast<T *>(array.data) + row * array.stride;
}

template <typename T> __device__ __forceinline__ T *element_at(const void *array, int64_t row, int width, int column) {
    return static_cast<T *>(const_cast<void *>(array)) + row * width + column;
}

} // namespace gk
