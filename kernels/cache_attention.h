/* The part of the contract for attention over the paged cache. */
#ifndef GK_CACHE_ATTENTION_H
#define GK_CACHE_ATTENTION_H

#include "dense.h"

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
    int32_t own_lead;                   /* full pages of its own that may be read before the shared ones */
    bool lone;                          /* no other item reads its shared keys, or few of them */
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
    int32_t busy_items; /* about how many are not padding */
    bool narrow;        /* none has over GK_NARROW_QUERIES queries */
    int32_t window; /* unless 0, a row sees only this many keys, its new one included. Pages behind them are not read */
    float scale;
} gk_decode_attention_params;

enum { GK_PARTIAL_TAIL = 4 }; /* room for the log-sum-exp, keeping 16-byte alignment */

#endif
