/* The contract between the engine and a back end: a parameter struct per op and one table.
 *
 * Pointers are device memory unless marked "host". Arrays are dense and row-major unless a stride is
 * given; strides count elements. A `void *` array holds the op's `dtype`. Sums are taken in fp32.
 * Callers validate shapes, indices and alignment (GK_CUDA_ALIGN on a GPU, one element on the CPU). */
#ifndef GK_KERNELS_H
#define GK_KERNELS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
    GK_OK,
    GK_INVALID,
    GK_UNSUPPORTED,
    GK_NO_MEMORY,
    GK_NOT_FINITE,
    GK_INTERRUPTED,
    GK_DEVICE_ERROR
} gk_status;
typedef enum { GK_F32, GK_BF16, GK_F16 } gk_dtype;

enum {
    GK_PAGE = 16,          /* keys in a cache page: one tensor-core step */
    GK_BURST = 8,          /* most decode steps between two looks by the host */
    GK_TILE_QUERIES = 64,  /* most queries in one decode attention item */
    GK_MAX_HEAD_DIM = 512, /* a GPU takes multiples of 16 */
    GK_NARROW_HEAD = 128,  /* a wider head is cut into slices of this size */
    GK_SUM_TILE = 128,     /* logits in one gk_tile_sum */
    GK_CUDA_ALIGN = 16,    /* bytes, for pointers and row strides */
    GK_ERROR_BYTES = 320,
};

#define GK_TRY(call)                                                                                                   \
    do {                                                                                                               \
        gk_status gk_try_status = (call);                                                                              \
        if (gk_try_status != GK_OK) return gk_try_status;                                                              \
    } while (0)

/* Marks a function that both back ends run. */
#ifdef __CUDACC__
#define GK_RULE static inline __host__ __device__
#else
#define GK_RULE static inline
#endif

static inline size_t gk_dtype_size(gk_dtype dtype) { return dtype == GK_F32 ? 4 : 2; }

/* A decode attention item has that many times fewer queries, or one row. */
static inline int32_t gk_head_slices(int32_t head_dim) {
    return head_dim <= GK_NARROW_HEAD ? 1 : head_dim <= 2 * GK_NARROW_HEAD ? 2 : 4;
}

/* What a profiler hears while a decode step or a training layer is issued: an op as it begins, then each kernel that it
 * launches. */
typedef struct {
    const char *op, *kernel;        /* one of the two is NULL */
    int32_t registers, local_bytes; /* of a thread; -1 for a library's kernels */
    int64_t prompt_keys; /* with an op: the keys of prompts that the step's attention reads, for each KV head */
    double flops, bytes; /* with an op of the training pass: the least that it must do */
} gk_event;

/* Where one call runs. It belongs to one thread, so back ends share nothing between calls. */
typedef struct gk_context {
    const struct gk_backend *backend;
    int device;
    void *stream;
    int threads;   /* CPU threads that an op may use */
    bool portable; /* use the sm_80 kernels on any GPU */
    /* May be NULL. Cheap, and only for the calling thread. Once true it stays true. */
    bool (*interrupted)(void *user);
    void (*observe)(void *user, const gk_event *event); /* may be NULL */
    bool observes_all;                                  /* it hears of kernels outside a step graph too */
    void *user;

    /* Set by the back end. */
    int processors;   /* multiprocessors, or threads */
    int capability;   /* 90 for sm_90; 0 on the CPU */
    bool capturing;   /* ops are being recorded into a step graph */
    int outer_device; /* current before `open` */
    void *outer_stream;

    char error[GK_ERROR_BYTES]; /* the cause of the last status other than GK_OK */
} gk_context;

/* Records the message in the context and returns `status`. */
__attribute__((format(printf, 3, 4))) gk_status gk_fail(gk_context *ctx, gk_status status, const char *format, ...);

/* ---- Dense layers ---- */

/* Values that no tensor core reads, and that autocast therefore leaves in fp32, such as gains and the embedding. */
typedef struct {
    const void *data;
    bool wide;     /* they are fp32, whatever the op's dtype */
    bool from_one; /* of a gain: it is 1 + these */
} gk_values;

typedef enum { GK_SILU, GK_GELU /* by tanh */ } gk_activation;

/* Both are x * sigmoid(x * (linear + cubic * x^2)). SiLU has 1 and 0. */
#define GK_GELU_LINEAR 1.5957691216F
#define GK_GELU_CUBIC 0.0713548163F

/* out = residual / rms(residual) * gain. With `tokens`, the residual is first set to their lines of `table`.
 * Before the norm it is multiplied by `rescale`, in place. With no gain there is no norm: out = residual. */
typedef struct {
    void *out;             /* [rows, width] */
    float *residual;       /* [rows, width] */
    gk_values table;       /* [vocab, width] */
    const int32_t *tokens; /* [rows], or NULL */
    int64_t token_stride;
    gk_values gain; /* [width] */
    float eps, rescale;
    int32_t rows, width;
    gk_dtype dtype;
} gk_norm_params;

/* The end of a block that norms its output: then.residual = before + branch / rms(branch) * gain. The norm `then`
 * follows, unless its `out` is NULL. It has no tokens. */
typedef struct {
    const float *before; /* [rows, width]. It may be then.residual */
    const void *branch;  /* [rows, width]. It may be then.out */
    gk_values gain;
    float eps;
    gk_norm_params then;
} gk_add_norm_params;

/* A gate on each token's own input to one layer:
 * gates = activation(gates) * scale * (projected / rms(projected) * gain + table_scale * the token's line of `table`)
 */
typedef struct {
    void *gates;           /* [rows, width] */
    const void *projected; /* [rows, stride], of which the layer has `width` columns from `first` on */
    gk_values table;       /* [vocab, stride], likewise */
    const int32_t *tokens; /* [rows] */
    int64_t token_stride;
    gk_values gain; /* [width] */
    float eps, scale, table_scale;
    int32_t rows, width, first, stride;
    gk_activation activation;
    gk_dtype dtype;
} gk_token_gate_params;

/* logits = cap * tanh(logits / cap) */
typedef struct {
    float *logits;
    int64_t count;
    float cap;
} gk_cap_params;

enum { GK_BLOCK_WEIGHTS = 64, GK_NESTED_BLOCKS = 256 };

/* A matrix of 4-bit codes, two to a byte with the high half first. A weight is table[code] * its block's scale, rounded
 * to the op's dtype. k is a multiple of GK_BLOCK_WEIGHTS. */
typedef struct {
    const float *table; /* [16], or NULL in a matrix that is not quantised */
    const void *scales; /* for each block: a float, or if nested, a code of one byte */
    /* If nested, a scale is nested_table[code] * nested_scales[block / GK_NESTED_BLOCKS] + *offset. */
    const float *nested_table, *nested_scales, *offset;
    int32_t first_block; /* in `scales` */
} gk_quantised;

typedef struct {
    const void *weight;  /* [n, k] */
    const void *bias;    /* [n], or NULL */
    const void *adapter; /* [n, rank], if the product has a rank */
    int32_t n;
    gk_quantised quantised;
} gk_matrix;

/* out = a quantised matrix. */
typedef struct {
    void *out; /* [n, k] */
    const void *codes;
    gk_quantised quantised;
    int32_t n, k;
    gk_dtype dtype;
} gk_expand_params;

typedef enum {
    GK_LINEAR_CONCAT,   /* out [rows, sum of n]: the products side by side */
    GK_LINEAR_SWIGLU,   /* out [rows, n] = activation(first product) * second product */
    GK_LINEAR_LOGITS,   /* out [rows, n] in fp32, from one matrix */
    GK_LINEAR_RESIDUAL, /* the same, but added to what `out` holds */
} gk_linear_kind;

typedef enum {
    GK_ROUTE_LIBRARY,  /* cuBLAS, or the CPU's one way */
    GK_ROUTE_PORTABLE, /* our mma.sync kernel */
    GK_ROUTE_FUSED,    /* our Hopper kernel, which alone takes a gk_fusion */
} gk_route;

/* How a product is run. What a route doesn't use is 0. */
typedef struct {
    int32_t route;
    int32_t rows, columns; /* of a block's tile; SwiGLU takes half of the columns from each matrix */
    int32_t splits;        /* blocks that share a tile's k */
    int32_t stages;        /* slabs of k in a block's shared memory */
} gk_tiling;

enum {
    GK_MOST_TILINGS = 2048,
    GK_NARROWEST_TILE = 16,
    GK_TILING_EDITION = 1, /* raise it when a change to the kernels outdates the tilings that users have measured */
};

/* GK_SUM_TILE adjacent logits of a row, or those left at its end. NaN or +inf among them makes `total` NaN. */
typedef struct {
    float top;   /* the largest */
    float total; /* the sum of exp((logit - top) * inv_temperature); 0 if all are -inf */
} gk_tile_sum;

/* Sums of squares of rows, in parts. */
typedef struct {
    float *data; /* [rows, parts], with zeros up to a multiple of 4 parts */
    int32_t parts;
} gk_squares;

/* Work done inside a product. A pointer that is NULL leaves its part out. An RMS norm is shared between two
 * products: the first applies the gain, and the second divides its rows by the RMS. */
typedef struct {
    gk_squares x_squares; /* products, but not biases, are divided by sqrt(sum of the parts / k + eps) */
    float eps;

    /* RESIDUAL: gained = out * gain, and the squares of `out`, a part for each tile of columns. */
    void *gained;   /* [rows, n] */
    gk_values gain; /* [n] */
    gk_squares squares;

    gk_tile_sum *tile_sums; /* LOGITS: [rows, ceil(n / GK_SUM_TILE)] */
    float inv_temperature;
} gk_fusion;

/* Products x W^T + low adapter^T + bias with one to three matrices, each read where it lies. */
typedef struct {
    void *out;
    const void *x;   /* [rows, k] */
    const void *low; /* [rows, rank]: x through LoRA's first matrix */
    gk_matrix matrices[3];
    void *scratch; /* linear_scratch(rows, k + rank, n if SWIGLU else 0) bytes, aligned to 256 */
    int32_t count, rows, k;
    int32_t rank; /* a multiple of 8; 0 with no adapter */
    gk_linear_kind kind;
    gk_activation activation;
    gk_dtype dtype;
    bool in_order;    /* a fused product sums k in one pass, and so rounds as cuBLAS does for a trainer */
    gk_tiling tiling; /* which `can_tile` accepts */
    gk_fusion fusion;
} gk_linear_params;

static inline gk_dtype gk_output_dtype(const gk_linear_params *p) {
    return p->kind == GK_LINEAR_LOGITS || p->kind == GK_LINEAR_RESIDUAL ? GK_F32 : p->dtype;
}

/* Columns of `out`. */
static inline int32_t gk_output_width(const gk_linear_params *p) {
    if (p->kind != GK_LINEAR_CONCAT) return p->matrices[0].n;
    return p->matrices[0].n + (p->count > 1 ? p->matrices[1].n : 0) + (p->count > 2 ? p->matrices[2].n : 0);
}

/* ---- Attention over the cache ---- */

/* One layer's new tokens and its cache. Each q and k head is RMS-normed if it has a gain, then
 * elements (i, i + rotated / 2), i < rotated / 2, are turned by the fp32 angle position * inv_freq[i] and multiplied
 * by rope_scale. In decode k and v may be NULL, if the cache has the new tokens' already. */
typedef struct {
    void *q;                              /* [tokens, q_heads, head_dim] */
    void *k, *v;                          /* [tokens, kv_heads, head_dim] */
    int64_t q_stride, k_stride, v_stride; /* between tokens */
    void *cache;                          /* [pages, kv_heads, 2 (k, v), GK_PAGE, head_dim] */
    gk_values q_gain, k_gain;             /* [head_dim], or NULL */
    const float *inv_freq;                /* [rotated / 2], or NULL for no rotation and no rope_scale */
    float eps, rope_scale;
    int32_t q_heads, kv_heads, head_dim;
    int32_t q_step;  /* between the heads of q: head_dim, or twice that if each is followed by its output gate */
    int32_t rotated; /* at most head_dim */
    bool norms_v;    /* each head of v is divided by its RMS. Only a rollout's ops do that */
    gk_dtype dtype;
} gk_heads;

/* out = attended * sigmoid(gates). With `d_gates` it runs backward, and turns the gradient in `out` into that of
 * `attended`. */
typedef struct {
    void *out;            /* [tokens, heads, head_dim]. In forward it may be `attended` */
    const void *attended; /* likewise */
    const void *gates;    /* a head's are 2 * head_dim after the one before */
    void *d_gates;        /* laid out as `gates`, or NULL */
    int64_t gate_stride;  /* between tokens */
    int32_t tokens, heads, head_dim;
    gk_dtype dtype;
} gk_output_gate_params;

/* Prefill: norms and rotates q and k in place, and copies k and v to the cache. */
typedef struct {
    gk_heads heads;
    const int32_t *positions; /* [tokens] */
    const int32_t *slots;     /* [tokens]: page * GK_PAGE + offset, or -1 to store nothing */
    int32_t tokens;
} gk_rope_store_params;

/* Prefill: copies keys and values from the cache to k and v. Of `heads` it reads neither q nor what rotates. */
typedef struct {
    gk_heads heads;
    const int32_t *slots; /* [tokens], or -1 to copy nothing */
    int32_t tokens;
} gk_gather_params;

/* A sequence that goes on after a page of only `tail` keys, 0 < tail < GK_PAGE. pages[pages_at] is that page, and the
 * `count` after it are the sequence's. */
typedef struct {
    int32_t pages_at, count, tail;
} gk_shift;

/* In every layer, moves each sequence's keys and values `tail` places on, and puts copies of the tail's before them.
 * The last `tail` are lost. No two sequences have a page in common, but for their tails. */
typedef struct {
    void *arena; /* [layers, page_count, kv_heads, 2, GK_PAGE, key_bytes] */
    const gk_shift *shifts;
    const int32_t *pages;
    int32_t count, layers, page_count, kv_heads, key_bytes;
} gk_shift_params;

typedef enum { GK_ROW_IDLE, GK_ROW_LIVE, GK_ROW_EOS, GK_ROW_FULL, GK_ROW_NOT_FINITE } gk_row_state;

/* A decoding row, as the device keeps it. Attention and the sampler skip rows that are not live. */
typedef struct {
    int32_t token;             /* the next input, at position shared + own */
    int32_t shared;            /* keys in the shared prompt pages */
    int32_t own;               /* keys in the row's own pages, which is also the number of tokens sampled */
    int32_t state;             /* gk_row_state */
    int32_t id;                /* keys the row's noise */
    int32_t first_part, parts; /* its partial results; a row with one part uses no scratch */
} gk_row;

/* A span of keys for `rows` adjacent rows; it is run once per KV head. The span is `shared_keys` keys
 * from pages[shared_at] on, then (only if rows == 1) the own keys own_begin <= j < min(own_end,
 * own + 1) from pages[own_at] on; that range may be empty. Own key number `own` is the new token:
 * the item that covers it writes it to the cache. */
typedef struct {
    int32_t row, rows; /* rows * q_heads / kv_heads <= GK_TILE_QUERIES; 0 rows marks padding */
    int32_t part;      /* which of each row's parts this is */
    int32_t shared_at, shared_keys;
    int32_t shared_first; /* the position of the first shared key. Own key j is at the row's `shared` + j */
    int32_t own_at, own_begin, own_end; /* own_begin is a multiple of GK_PAGE, and starts pages[own_at] */
} gk_attention_item;

/* Decode: q/k norm, RoPE, cache write and attention. q, k and v are only read. A row's parts are
 * merged by log-sum-exp in part order, so the result does not depend on timing. `out` is unspecified for a row that is
 * not live. */
typedef struct {
    void *out; /* [row_count, q_heads, head_dim] */
    gk_heads heads;
    const gk_row *rows;             /* [row_count] */
    const gk_attention_item *items; /* [item_count] */
    const int32_t *pages;
    float *partials;   /* [parts, q_heads, head_dim + GK_PARTIAL_TAIL] */
    uint32_t *tickets; /* [row_count, kv_heads]: zero before and after */
    int32_t row_count, item_count;
    int32_t window; /* unless 0, a row sees only this many keys, its new one included. Pages behind them are not read */
    float scale;
} gk_decode_attention_params;

enum { GK_PARTIAL_TAIL = 4 }; /* room for the log-sum-exp, keeping 16-byte alignment */

/* ---- Sampling (the rule itself is in sampling.h) ---- */

/* What is added to a row's logits, for the tiles of GK_SUM_TILE tokens that have any. */
typedef struct {
    const int32_t *lines; /* [tiles]: a tile's line of `values`, or -1. NULL with no bias */
    const float *values;  /* [lines, GK_SUM_TILE], finite or -inf */
} gk_bias;

/* How one row draws. */
typedef struct {
    uint64_t seed;
    float temperature; /* 0 is greedy */
    /* The model's scale of the logits over the temperature, or over 1 if greedy. The penalty commutes with that scale.
     */
    float inv_temperature;
    float top_p, min_p, repetition_penalty;
    int32_t top_k; /* 0 is off */
    int32_t min_new_tokens, max_new_tokens;
    int32_t eos_count;
    const int32_t *eos;
    uint32_t *seen; /* [(vocab + 31) / 32]: a bit for each token that the row has seen. NULL with no penalty */
    gk_bias bias;
} gk_sampling;

typedef struct {
    int32_t token;
    float logprob;
} gk_draw;

/* Draws a token for each live row and advances the row with gk_advance_row. A row whose logits hold
 * NaN or +inf, or leave nothing to draw, only gets the state GK_ROW_NOT_FINITE. */
typedef struct {
    gk_row *rows;                 /* [row_count] */
    const gk_sampling *samplings; /* [row_count], which no kernel writes */
    gk_draw *draws;               /* [row_count, GK_BURST]: a ring indexed by `own` */
    const float *logits;          /* [row_count, vocab] */
    gk_tile_sum *tile_sums;       /* [row_count, ceil(vocab / GK_SUM_TILE)], which the sampler may overwrite */
    void *scratch;                /* sample_scratch(row_count, vocab) bytes, aligned to 256 */
    int32_t row_count, vocab;
    bool summed; /* the LM head has filled `tile_sums` */
    bool plain;  /* gk_is_plain holds for every row */
} gk_sample_params;

/* ---- DualKV attention ---- */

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

/* ---- The training head ---- */

/* With p = softmax(logits * inv_temperature), forward writes lse, the log of p[target] and the entropy
 * of p. Backward reads lse and entropy, and writes the gradient with respect to the logits. A target
 * outside the vocabulary gives a NaN log-prob. */
typedef struct {
    float *logprob, *entropy, *lse;     /* [rows]; entropy may be NULL */
    void *d_logits;                     /* [rows, vocab] in `dtype`; in fp32 it may be `logits` */
    const float *d_logprob, *d_entropy; /* [rows]; d_entropy may be NULL */
    const float *logits;                /* [rows, vocab] */
    const int64_t *targets;             /* [rows] */
    int32_t rows, vocab;                /* any vocab: rows need not be aligned */
    float inv_temperature;
    gk_dtype dtype;
} gk_logprob_params;

/* ---- Fingerprints (the rule itself is in fingerprint.h) ---- */

enum { GK_PIECE_BYTES = 1 << 20 };

typedef struct {
    const void *data; /* with any alignment */
    int64_t bytes;    /* at most GK_PIECE_BYTES */
} gk_piece;

typedef struct {
    uint64_t *sums; /* [count] */
    const gk_piece *pieces;
    int32_t count;
} gk_fingerprint_params;

/* ---- The table ---- */

struct gk_delta_params; /* delta.h */
struct gk_route_params; /* experts.h, as are the next two */
struct gk_grouped_params;
struct gk_combine_params;

typedef struct gk_backend {
    const char *name;
    int32_t max_rows;            /* rows decoded at once */
    int32_t block_rows;          /* rows that keep a matrix product efficient; bounds scratch */
    int32_t items_per_processor; /* decode attention items that keep one processor busy */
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

    /* Whether `linear` takes this product of quantised matrices, whatever its tiling. NULL if it never does. */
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
    gk_status (*fingerprint)(gk_context *ctx, const gk_fingerprint_params *p);

    const struct gk_training_ops *training; /* training.h */
} gk_backend;

const gk_backend *gk_cpu_backend(void);
const gk_backend *gk_cuda_backend(void); /* only in a build with GK_WITH_CUDA */

#ifdef __cplusplus
}
#endif
#endif
