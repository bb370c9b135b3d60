/* The part of the contract for DualKV: attention over tokens that are packed as a tree. */
#ifndef GK_TREE_ATTENTION_H
#define GK_TREE_ATTENTION_H

#include "context.h"

/* Segments are in depth-first order and may be empty. Key j of a segment is seen by the queries
 * j <= i < subtree_end. */
typedef struct {
    int32_t start, length; /* in tokens */
    int32_t parent;        /* a lower index, or -1 */
    int32_t subtree_end;   /* one past the last token of the segment and its descendants */
    int32_t position;      /* of its first token: how many its ancestors have */
} gk_segment;

typedef struct {
    const gk_segment *segments; /* host */
    int32_t segment_count, tokens, q_heads, kv_heads, head_dim;
    bool backward; /* plan the backward pass rather than the forward */
    bool deterministic;
    /* Forward only: the first `lenders` segments have keys and no queries, and may overlap any other. The order is then
     * free, if each segment's tokens come after its ancestors'. */
    int32_t lenders;
    /* Unless 0, a query sees only the keys that are less than this many positions before it. Forward reads no key that
     * all the queries of a segment are past. */
    int32_t window;
} gk_dualkv_shape;

/* A back end's schedule for one shape. `data` is host memory without pointers, which the caller
 * copies to the device and later frees with free(). It serves any number of launches. */
typedef struct {
    void *data;
    size_t bytes;
    size_t scratch_bytes;
} gk_dualkv_plan;

/* [tokens, heads, head_dim], dense along head_dim. */
typedef struct {
    void *data;
    int64_t token_stride, head_stride;
} gk_strided;

/* Forward writes out and lse. Backward reads them and d_out, and overwrites dq, dk and dv. */
typedef struct {
    gk_strided out, q, k, v;
    gk_strided d_out, dq, dk, dv;
    float *lse;            /* [q_heads, tokens], natural log; NULL in a forward with no backward */
    const void *plan;      /* the plan's data, on the device */
    const void *host_plan; /* and on the host */
    void *scratch;         /* the plan's scratch_bytes, uninitialised, aligned to 256 on a GPU */
    int32_t tokens, q_heads, kv_heads, head_dim; /* tokens > 0 */
    float scale;
    gk_dtype dtype;
} gk_dualkv_params;

#endif
