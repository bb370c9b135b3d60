/* Where a layer's activations lie. Unless marked, an array is [tokens, ...] in the pass's dtype. */
#ifndef GK_LAYOUT_H
#define GK_LAYOUT_H

#include "projection.h"

/* What backward reads of a block's forward. The norm's output is cheap to make again. */
typedef struct {
    gk_operands in, out;
    void *inner;  /* what `in` gives */
    void *mixed;  /* what `out` takes */
    void *branch; /* what it gives, if a norm follows */
} gk_block_values;

typedef struct {
    gk_block_values attention, mlp;
    gk_array rotated; /* q and k: within attention.inner, unless head norms need that as it was */
    void *attended;   /* attention.mixed, unless a gate comes between */
    float *lse;       /* [q_heads, tokens] */
    float *middle;    /* the residual between the blocks */
    bool has_mixed;   /* mlp.mixed outlives forward */
} gk_layer_values;

typedef struct {
    gk_operand_gradients in, out;
    float *gain, *after; /* [width] */
    void *inner, *mixed;
} gk_block_gradients;

typedef struct {
    gk_layer_values values;
    void *workspace, *dropped, *expanded, *normed, *attention_scratch;
    /* Backward's. */
    gk_block_gradients d_attention, d_mlp;
    float *d_head_gains; /* [2, head_dim] */
    void *raise_scratch;
    void *d_y; /* of a block's last product */
} gk_layout;

typedef enum {
    GK_FORWARD_ONLY,
    GK_FORWARD_AND_SAVE,
    GK_BACKWARD_FROM_SAVED,
    GK_FORWARD_AND_BACKWARD, /* from the layer's input alone: a checkpoint */
} gk_mode;

static inline bool gk_uses_saved(gk_mode mode) { return mode == GK_FORWARD_AND_SAVE || mode == GK_BACKWARD_FROM_SAVED; }

/* Only shapes decide what goes where in `saved`, so forward and backward agree on it. */
gk_layout gk_lay_out(const gk_pass *pass, const gk_trained_layer *layer, gk_mode mode, gk_room *saved,
                     gk_room *scratch);

#endif
