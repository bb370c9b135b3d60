/* The CPU's table of training ops. They take their room from gk_parallel, and none is fused into a product. */
#include "ops.h"

const gk_training_ops gk_cpu_training = {
    .convert = gk_cpu_convert,
    .multiply = gk_cpu_multiply,
    .sum_rows = gk_cpu_sum_rows,
    .norm_backward = gk_cpu_norm_backward,
    .branch_backward = gk_cpu_branch_backward,
    .rotate_forward = gk_cpu_rotate_forward,
    .rotate_backward = gk_cpu_rotate_backward,
    .gate_forward = gk_cpu_gate_forward,
    .gate_backward = gk_cpu_gate_backward,
    .dropout = gk_cpu_dropout,
};
