/* Copies of cached keys and values: out of their pages, and along them. */
#include "cpu/rope/rope.h"

static void gather_token(const gk_worker *worker, const void *job, int64_t token) {
    (void)worker;
    const gk_gather_params *p = job;
    const gk_heads *heads = &p->heads;
    const int64_t dim = heads->head_dim, page = p->slots[token] / GK_PAGE, offset = p->slots[token] % GK_PAGE;
    const size_t bytes = (size_t)dim * gk_dtype_size(heads->dtype);
    for (int64_t head = 0; p->slots[token] >= 0 && head < heads->kv_heads; head++) {
        void *k = gk_at(heads->k, token * heads->k_stride + head * dim, heads->dtype);
        void *v = gk_at(heads->v, token * heads->v_stride + head * dim, heads->dtype);
        memcpy(k, gk_cached(heads, page, offset, head, GK_KEYS), bytes);
        memcpy(v, gk_cached(heads, page, offset, head, GK_VALUES), bytes);
    }
}

gk_status gk_cpu_gather(gk_context *ctx, const gk_gather_params *p) {
    return gk_parallel(ctx, gather_token, p, p->tokens, 0);
}

/* A task is a sequence in one layer. It goes from the last page to the first, so that no key is overwritten unread. */
static void shift_layer(const gk_worker *worker, const void *job, int64_t task) {
    (void)worker;
    const gk_shift_params *p = job;
    const gk_shift shift = p->shifts[task / p->layers];
    const int32_t *pages = p->pages + shift.pages_at;
    const size_t block = (size_t)GK_PAGE * (size_t)p->key_bytes, tail = (size_t)shift.tail * (size_t)p->key_bytes;
    const size_t page_bytes = 2 * (size_t)p->kv_heads * block;
    char *layer = (char *)p->arena + (size_t)(task % p->layers) * (size_t)p->page_count * page_bytes;
    for (int32_t i = shift.count; i > 0; i--) {
        char *page = layer + (size_t)pages[i] * page_bytes;
        const char *before = layer + (size_t)pages[i - 1] * page_bytes + (i > 1 ? block - tail : 0);
        for (size_t at = 0; at < page_bytes; at += block) {
            memmove(page + at + tail, page + at, block - tail);
            memcpy(page + at, before + at, tail);
        }
    }
}

gk_status gk_cpu_shift(gk_context *ctx, const gk_shift_params *p) {
    return gk_parallel(ctx, shift_layer, p, (int64_t)p->count * p->layers, 0);
}
