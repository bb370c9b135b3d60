/* A layer's mixture of experts, in a rollout. */
#ifndef GK_SPARSE_H
#define GK_SPARSE_H

#include "forward.h"

/* Of the workspace's `experts`, for this many rows at once. */
size_t gk_sparse_bytes(const gk_model *m, int64_t rows);
/* Adds to these rows of the residual, from those of `hidden`. */
gk_status gk_run_experts(gk_forward *f, const gk_layer *layer, int32_t first, int32_t rows);

#endif
