/* Prefill's q/k norm, RoPE and cache write. A task is a token, whose heads share one set of sines
 * and cosines; those and cache bandwidth bound it. */
#include "rope.h"

#include <math.h>

void gk_rotation_at(gk_rotation *rotation, const gk_heads *heads, int64_t position) {
    if (!heads->inv_freq) return;
    for (int32_t i = 0; i < heads->rotated / 2; i++) {
        float angle = (float)position * heads->inv_freq[i];
        rotation->cos[i] = cosf(angle) * heads->rope_scale;
        rotation->sin[i] = sinf(angle) * heads->rope_scale;
    }
}

void gk_rotate_head(const gk_simd *simd, float *out, const void *head, gk_values gain, const gk_heads *heads,
                    const gk_rotation *rotation) {
    const int32_t dim = heads->head_dim, half = heads->rotated / 2;
    simd->widen(out, head, dim, heads->dtype);
    if (gain.data) {
        float wide_gain[GK_MAX_HEAD_DIM];
        gk_read_values(simd, wide_gain, gain, 0, dim, heads->dtype);
        float inv_rms = 1 / sqrtf(simd->dot(out, out, dim) / (float)dim + heads->eps);
        for (int32_t i = 0; i < dim; i++) out[i] = out[i] * inv_rms * wide_gain[i];
    }
    if (!heads->inv_freq) return;
    for (int32_t i = 0; i < half; i++) {
        float low = out[i], high = out[i + half];
        out[i] = low * rotation->cos[i] - high * rotation->sin[i];
        out[i + half] = high * rotation->cos[i] + low * rotation->sin[i];
    }
}

void gk_store_value(const gk_simd *simd, void *to, const void *head, const gk_heads *heads) {
    const int32_t dim = heads->head_dim;
    float x[GK_MAX_HEAD_DIM];
    simd->widen(x, head, dim, heads->dtype);
    const float scale = heads->norms_v ? 1 / sqrtf(simd->dot(x, x, dim) / (float)dim + heads->eps) : 1;
    for (int32_t i = 0; i < dim; i++) x[i] *= scale;
    simd->narrow(to, x, dim, heads->dtype);
}

static void rotate_in_place(const gk_simd *simd, void *head, gk_values gain, const gk_heads *heads,
                            const gk_rotation *rotation) {
    float rotated[GK_MAX_HEAD_DIM];
    gk_rotate_head(simd, rotated, head, gain, heads, rotation);
    simd->narrow(head, rotated, heads->head_dim, heads->dtype);
}

static void rope_store_token(const gk_worker *worker, const void *job, int64_t token) {
    const gk_rope_store_params *p = job;
    const gk_heads *heads = &p->heads;
    const int64_t dim = heads->head_dim, slot = p->slots[token];
    const size_t bytes = (size_t)dim * gk_dtype_size(heads->dtype);
    gk_rotation *rotation = worker->workspace;
    gk_rotation_at(rotation, heads, p->positions[token]);

    for (int64_t head = 0; head < heads->q_heads; head++) {
        void *q = gk_at(heads->q, token * heads->q_stride + head * heads->q_step, heads->dtype);
        rotate_in_place(worker->simd, q, heads->q_gain, heads, rotation);
    }
    for (int64_t head = 0; head < heads->kv_heads; head++) {
        void *k = gk_at(heads->k, token * heads->k_stride + head * dim, heads->dtype);
        void *v = gk_at(heads->v, token * heads->v_stride + head * dim, heads->dtype);
        rotate_in_place(worker->simd, k, heads->k_gain, heads, rotation);
        if (heads->norms_v) gk_store_value(worker->simd, v, v, heads);
        if (slot < 0) continue;
        memcpy(gk_cached(heads, slot / GK_PAGE, slot % GK_PAGE, head, GK_KEYS), k, bytes);
        memcpy(gk_cached(heads, slot / GK_PAGE, slot % GK_PAGE, head, GK_VALUES), v, bytes);
    }
}

gk_status gk_cpu_rope_store(gk_context *ctx, const gk_rope_store_params *p) {
    return gk_parallel(ctx, rope_store_token, p, p->tokens, sizeof(gk_rotation));
}
