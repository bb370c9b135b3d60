// The CUDA back end's table of training ops.
#include "cuda/linear/cublas.cuh"
#include "cuda/ops.cuh"
#include "ops.cuh"

const gk_training_ops *gk::training_ops() {
    static const gk_training_ops table = [] {
        gk_training_ops ops = {};
        ops.workspace_bytes = CUBLAS_WORKSPACE_BYTES;
        ops.convert = convert;
        ops.multiply = cublas_gemm;
        ops.sum_rows = sum_rows;
        ops.norm_backward = norm_backward;
        ops.branch_backward = branch_backward;
        ops.rotate_forward = rotate_forward;
        ops.rotate_backward = rotate_backward;
        ops.gate_forward = gate_forward;
        ops.gate_backward = gate_backward;
        ops.dropout = dropout;
        ops.raise_backward_scratch = raise_backward_scratch;
        ops.raise_backward = raise_backward;
        ops.fuses = fuses;
        ops.product = product;
        return ops;
    }();
    return &table;
}
