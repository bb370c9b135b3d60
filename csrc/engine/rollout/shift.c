#include "shift.h"

typedef struct {
    GK_ARRAY(gk_shift) shifts;
    GK_ARRAY(int32_t) pages;
} lists;

static gk_status list_ended(gk_context *ctx, lists *l, const gk_scheduler *s) {
    for (int64_t i = 0; i < s->running.count; i++) {
        const gk_sample *sample = s->running.at[i];
        const gk_sequence *path = sample->own.parent;
        const gk_shift shift = {(int32_t)l->pages.count, gk_pages_to_graft(sample), gk_tail_keys(sample)};
        if (shift.count == 0 || shift.tail == 0) continue;
        GK_PUSH(ctx, l->shifts, shift);
        GK_PUSH(ctx, l->pages, path->pages.at[path->pages.count - 1]);
        for (int32_t page = 0; page < shift.count; page++) GK_PUSH(ctx, l->pages, sample->own.pages.at[page]);
    }
    return GK_OK;
}

static gk_status shift_listed(gk_context *ctx, const gk_model *m, gk_memory *memory, const lists *l,
                              int32_t page_count) {
    size_t bytes = 0, shifts_at = gk_carve(&bytes, GK_BYTES(l->shifts)),
           pages_at = gk_carve(&bytes, GK_BYTES(l->pages));
    GK_TRY(gk_memory_ensure(ctx, memory, GK_CHUNK_INPUT, bytes));
    char *device = gk_memory_at(memory, GK_CHUNK_INPUT);
    GK_TRY(ctx->backend->upload(ctx, device + shifts_at, l->shifts.at, GK_BYTES(l->shifts)));
    GK_TRY(ctx->backend->upload(ctx, device + pages_at, l->pages.at, GK_BYTES(l->pages)));
    const int32_t together = gk_heads_differ(m) ? 1 : m->kv_layers;
    for (int32_t i = 0, done = 0; done < m->kv_layers; i++) {
        const gk_attention *a = &m->layers[i].attention;
        if (!gk_holds_keys(&m->layers[i])) continue;
        const gk_shift_params p = {.arena = (char *)gk_memory_at(memory, GK_ARENA) + a->cache_at * (size_t)page_count,
                                   .shifts = (gk_shift *)(device + shifts_at),
                                   .pages = (int32_t *)(device + pages_at),
                                   .count = (int32_t)l->shifts.count,
                                   .layers = together,
                                   .page_count = page_count,
                                   .kv_heads = m->heads[a->slides].kv_heads,
                                   .key_bytes = m->heads[a->slides].head_dim * (int32_t)gk_dtype_size(m->dtype)};
        GK_TRY(ctx->backend->shift(ctx, &p));
        done += together;
    }
    return GK_OK;
}

gk_status gk_shift_ended(gk_context *ctx, const gk_model *m, gk_memory *memory, const gk_scheduler *s) {
    lists l = {0};
    gk_status status = list_ended(ctx, &l, s);
    if (status == GK_OK && l.shifts.count > 0) status = shift_listed(ctx, m, memory, &l, s->tree.cache.page_count);
    free(l.shifts.at);
    free(l.pages.at);
    return status;
}
