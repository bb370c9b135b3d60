/* Gathers the inner loops of one instruction set into the initialiser of a gk_simd. */
#ifndef GK_CPU_SIMD_TABLE_H
#define GK_CPU_SIMD_TABLE_H

#include "dot.h"
#include "elementwise.h"
#include "multiply.h"
#include "softmax.h"

#define SIMD_TABLE(title)                                                                                              \
    {                                                                                                                  \
        .name = (title), .lanes = LANES, .multiply = multiply, .dot_rows = dot_rows, .dot = dot, .widen = widen,       \
        .widen_unordered = widen_unordered, .narrow = narrow, .sigmoid = sigmoids, .blend = blend, .swiglu = swiglu,   \
        .swiglu_gradient = swiglu_gradient, .peak = find_peak, .exp_sums = exp_sums,                                   \
        .softmax_gradient = softmax_gradient, .softmax_step = softmax_step, .softmax_backward = softmax_backward,      \
    }

#endif
