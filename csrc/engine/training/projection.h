/* A projection with its adapters, forward and backward. The adapters act as one: their first matrices are stacked,
 * and their second ones lie along the diagonal of one matrix, so they share each pass over an input or a gradient. */
#ifndef GK_PROJECTION_H
#define GK_PROJECTION_H

#include "work.h"

/* What forward makes and backward reads, in the pass's dtype. */
typedef struct {
    const gk_trained_projection *of;
    gk_stack weights;         /* the owner's own, or `staged` */
    void *staged, *bias;      /* [n, k] and [n] */
    void *lowering, *raising; /* [rank, k] and [n, rank], the second with the scales */
    void *low;                /* [tokens, rank] */
} gk_operands;

/* Backward's own. */
typedef struct {
    void *low;
    float *lowering, *raising, *bias;
} gk_operand_gradients;

gk_operands gk_operands_in(gk_room *room, const gk_pass *pass, const gk_trained_projection *projection);
gk_operand_gradients gk_operand_gradients_in(gk_room *room, const gk_pass *pass,
                                             const gk_trained_projection *projection);
/* The bytes of gk_work's `raise_scratch` that backward needs. */
size_t gk_raise_scratch(const gk_pass *pass, const gk_trained_projection *projection);
bool gk_has_dropout(const gk_trained_projection *projection);
/* How many of gk_work's `expanded` it needs. */
int64_t gk_expanded_weights(const gk_trained_projection *projection);

/* Queues the copies that fill in all but `low`. */
void gk_stage(gk_work *work, const gk_operands *operands);
/* Fills in `low`. */
gk_status gk_lower(const gk_work *work, const gk_operands *operands, const void *x);
/* After those two. `product` has its x, its finish and what that needs. */
gk_status gk_project(const gk_work *work, const gk_operands *operands, gk_product_params product, bool keeps_both);

/* The gradient of the input, from that of the output in product.x. */
gk_status gk_project_back(const gk_work *work, const gk_operands *operands, const gk_operand_gradients *d,
                          gk_product_params product);
/* Whether gk_parameter_gradients will read `x`. */
bool gk_needs_input(const gk_trained_projection *projection);
/* After gk_project_back. The weights' are written, and the small ones queued. */
gk_status gk_parameter_gradients(gk_work *work, const gk_operands *operands, const gk_operand_gradients *d,
                                 const void *d_y, const void *x);

#endif
