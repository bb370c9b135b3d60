/* The contract between the engine and a back end: one table, and a parameter struct per op in the headers beside it.
 *
 * Pointers are device memory unless marked "host". Arrays are dense and row-major unless a stride is
 * given; strides count elements. A `void *` array holds the op's `dtype`. Sums are taken in fp32.
 * Callers validate shapes, indices and alignment (GK_CUDA_ALIGN on a GPU, one element on the CPU). */
#ifndef GK_KERNELS_H
#define GK_KERNELS_H

#include "cache_attention.h"
#include "context.h"
#include "dense.h"
#include "logits.h"
#include "tree_attention.h"

#ifdef __cplusplus
extern "C" {
#endif

struct gk_delta_params; /* delta.h */
struct gk_route_params; /* experts.h, as are the next two */
struct gk_grouped_params;
struct gk_combine_params;
struct gk_fingerprint_params; /* fingerprint.h */

typedef struct gk_backend {
    const char *name;
    int32_t max_rows;            /* rows decoded at once */
    int32_t block_rows;          /* rows that keep a matrix product efficient; bounds scratch */
    int32_t items_per_processor; /* decode attention items that keep one processor busy */
    int32_t busy_percent;        /* of the processors, that with an item each use all of the memory's bandwidth */
    int32_t narrow_keys;         /* prompt keys for each processor, below which latency outweighs reading them again */

    gk_status (*open)(gk_context *ctx);
    void (*close)(gk_context *ctx);
    /* Names the device of an open context, and the instruction set in use. */
    void (*describe)(gk_context *ctx, char *text, size_t size);
    /* GK_UNSUPPORTED, with the reason, unless the attention ops take this dtype and head size. */
    gk_status (*supports)(gk_context *ctx, gk_dtype dtype, int32_t head_dim);

    /* In stream order. `upload` has read the host memory, and `download` filled it, on return. */
    gk_status (*upload)(gk_context *ctx, void *to, const void *host, size_t bytes);
    gk_status (*download)(gk_context *ctx, void *host, const void *from, size_t bytes);
    gk_status (*copy)(gk_context *ctx, void *to, const void *from, size_t bytes);
    gk_status (*zero)(gk_context *ctx, void *to, size_t bytes);
    gk_status (*wait)(gk_context *ctx);

    /* NULL where ops run as they are called. Every successful begin needs its end. */
    gk_status (*graph_begin)(gk_context *ctx);
    gk_status (*graph_end)(gk_context *ctx, void **graph);
    gk_status (*graph_launch)(gk_context *ctx, void *graph);
    void (*graph_free)(void *graph);

    size_t (*linear_scratch)(int64_t rows, int64_t k, int64_t swiglu_n); /* grows with each argument */
    size_t (*sample_scratch)(int64_t rows, int64_t vocab);

    /* These read a product's shapes alone. NULL where there is one way. `tilings` puts the likeliest
     * first, and returns how many it wrote. */
    gk_tiling (*default_tiling)(const gk_context *ctx, const gk_linear_params *p);
    bool (*can_tile)(const gk_context *ctx, const gk_linear_params *p, const gk_tiling *tiling);
    int32_t (*tilings)(const gk_context *ctx, const gk_linear_params *p, gk_tiling all[GK_MOST_TILINGS]);

    /* Whether `linear` takes this product of quantised matrices. NULL if it never does. */
    bool (*takes_quantised)(const gk_linear_params *p);

    gk_status (*expand)(gk_context *ctx, const gk_expand_params *p);
    gk_status (*norm)(gk_context *ctx, const gk_norm_params *p);
    gk_status (*add_norm)(gk_context *ctx, const gk_add_norm_params *p);
    gk_status (*token_gate)(gk_context *ctx, const gk_token_gate_params *p);
    gk_status (*cap)(gk_context *ctx, const gk_cap_params *p);
    gk_status (*linear)(gk_context *ctx, const gk_linear_params *p);
    gk_status (*rope_store)(gk_context *ctx, const gk_rope_store_params *p);
    gk_status (*gather)(gk_context *ctx, const gk_gather_params *p);
    gk_status (*shift)(gk_context *ctx, const gk_shift_params *p);
    gk_status (*decode_attention)(gk_context *ctx, const gk_decode_attention_params *p);
    gk_status (*output_gate)(gk_context *ctx, const gk_output_gate_params *p);
    gk_status (*delta)(gk_context *ctx, const struct gk_delta_params *p);
    gk_status (*route)(gk_context *ctx, const struct gk_route_params *p);
    gk_status (*grouped)(gk_context *ctx, const struct gk_grouped_params *p);
    gk_status (*combine)(gk_context *ctx, const struct gk_combine_params *p);
    gk_status (*sample)(gk_context *ctx, const gk_sample_params *p);
    gk_status (*dualkv_plan)(gk_context *ctx, gk_dualkv_plan *plan, const gk_dualkv_shape *shape);
    gk_status (*dualkv_forward)(gk_context *ctx, const gk_dualkv_params *p);
    gk_status (*dualkv_backward)(gk_context *ctx, const gk_dualkv_params *p);
    gk_status (*logprob_forward)(gk_context *ctx, const gk_logprob_params *p);
    gk_status (*logprob_backward)(gk_context *ctx, const gk_logprob_params *p);
    gk_status (*fingerprint)(gk_context *ctx, const struct gk_fingerprint_params *p);

    const struct gk_training_ops *training; /* training.h */
} gk_backend;

const gk_backend *gk_cpu_backend(void);
const gk_backend *gk_cuda_backend(void); /* only in a build with GK_WITH_CUDA */

#ifdef __cplusplus
}
#endif
#endif
