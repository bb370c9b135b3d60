/* The norms of q's and k's heads with RoPE, and their gradient. A token's heads share one set of sines and cosines;
 * those and cache bandwidth bound it. */
#include "cpu/rope/rope.h"
#include "ops.h"

static int64_t column_of(const gk_heads *heads, int64_t head) {
    return head * heads->head_dim + gk_min(head, heads->q_heads) * (heads->q_step - heads->head_dim);
}

static void forward_token(const gk_worker *worker, const void *job, int64_t token) {
    const gk_rotate_params *p = job;
    const gk_heads *heads = &p->heads;
    const int64_t dim = heads->head_dim;
    gk_rotation *rotation = worker->workspace;
    gk_rotation_at(rotation, heads, p->positions[token]);
    for (int64_t head = 0; head < heads->q_heads + heads->kv_heads; head++) {
        float x[GK_MAX_HEAD_DIM];
        const void *raw = gk_corner(p->raw, token, column_of(heads, head), heads->dtype).data;
        gk_rotate_head(worker->simd, x, raw, head < heads->q_heads ? heads->q_gain : heads->k_gain, heads, rotation);
        gk_write_row(worker->simd, p->rotated, token, column_of(heads, head), x, dim, heads->dtype);
    }
}

static void backward_token(const gk_worker *worker, const void *job, int64_t token, float *d_gains) {
    const gk_rotate_params *p = job;
    const gk_heads *heads = &p->heads;
    const gk_simd *simd = worker->simd;
    const int64_t dim = heads->head_dim;
    gk_rotation *rotation = worker->workspace;
    gk_rotation_at(rotation, heads, -p->positions[token]); /* the transpose turns the other way */
    for (int64_t head = 0; head < heads->q_heads + heads->kv_heads; head++) {
        float d[GK_MAX_HEAD_DIM], x[GK_MAX_HEAD_DIM], gain[GK_MAX_HEAD_DIM];
        const void *d_rotated = gk_corner(p->rotated, token, column_of(heads, head), heads->dtype).data;
        gk_rotate_head(simd, d, d_rotated, (gk_values){0}, heads, rotation);
        if (heads->q_gain.data) {
            const bool is_key = head >= heads->q_heads;
            gk_read_values(simd, gain, is_key ? heads->k_gain : heads->q_gain, 0, dim, heads->dtype);
            gk_read_row(simd, x, p->raw, token, column_of(heads, head), dim, heads->dtype);
            gk_norm_gradient(simd, d, d_gains + is_key * dim, x, gain, dim, heads->eps);
        }
        gk_write_row(simd, p->rotated, token, column_of(heads, head), d, dim, heads->dtype);
    }
}

gk_status gk_cpu_rotate_forward(gk_context *ctx, const gk_rotate_params *p) {
    return gk_parallel(ctx, forward_token, p, p->tokens, sizeof(gk_rotation));
}

gk_status gk_cpu_rotate_backward(gk_context *ctx, const gk_rotate_params *p) {
    const int64_t gains = 2 * (int64_t)p->heads.head_dim;
    return gk_sum_over_rows(ctx, backward_token, p, p->tokens, sizeof(gk_rotation), p->d_gains, gains);
}
