/* All of a pass but its mixers: the residual, the norms, the products and the head. */
#ifndef GK_FORWARD_H
#define GK_FORWARD_H

#include "model.h"

enum { GK_REMEMBERED = 16 }; /* shapes of product; a pass has about ten */

/* Offsets in the workspace. */
typedef struct {
    size_t residual;  /* fp32, which costs little and keeps 16-bit rounding from adding up over layers */
    size_t hidden;    /* a norm's output */
    size_t projected; /* the layers' inputs */
    size_t squares, linear, low, expanded;
    size_t qkv, attended, mlp, experts, logits, tile_sums, sampler; /* three lifetimes that share memory */
    size_t bytes;
} gk_workspace;

typedef struct {
    gk_context *ctx;
    const gk_model *model;
    const gk_pass *pass;
    gk_workspace at;
    bool decode;
    int32_t norms;      /* so far */
    gk_squares squares; /* if `hidden` is still to be divided by its RMS */
    float eps;          /* of that RMS */
    /* The true residual is this times the stored one. It follows each block's residual_scale, so that a product adds to
     * the residual as it is. */
    float unit;
    gk_tuned chosen[GK_REMEMBERED];
    int32_t chosen_count;
} gk_forward;

static inline char *gk_row_of(const gk_forward *f, size_t offset, int64_t row, int64_t width) {
    return f->pass->workspace + offset + (size_t)(row * width) * gk_dtype_size(f->model->dtype);
}

/* Tells a profiler which op's kernels follow. */
void gk_announce_op(const gk_forward *f, const char *op);

/* out = the projection of at most block_rows rows. */
gk_status gk_project_rows(gk_forward *f, void *out, const gk_projection *projection, const void *x, int32_t rows,
                          gk_linear_kind kind, gk_activation activation);

gk_status gk_forward_begin(gk_forward *f, gk_context *ctx, const gk_model *m, const gk_pass *pass, bool decode);
/* Leaves the mixer's input at `qkv`. */
gk_status gk_before_mixer(gk_forward *f, const gk_layer *layer);
/* Takes its output from `attended`, and runs the rest of the layer. */
gk_status gk_after_mixer(gk_forward *f, const gk_layer *layer);
/* After the last layer. */
gk_status gk_draw_tokens(gk_forward *f, gk_sample_params sample);

#endif
