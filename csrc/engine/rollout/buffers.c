#include "buffers.h"

void gk_memory_give(gk_memory *memory, gk_buffer *buffer) {
    if (buffer->owner) memory->allocator.release(memory->allocator.user, buffer);
    *buffer = (gk_buffer){0};
}

static gk_status allocate(gk_context *ctx, gk_memory *memory, gk_buffer *buffer, size_t bytes, const char *purpose) {
    gk_status status = memory->allocator.allocate(memory->allocator.user, buffer, bytes);
    if (status == GK_OK) return GK_OK;
    return gk_fail(ctx, status, "out of memory: %.1f MiB for %s could not be allocated", (double)bytes / (1 << 20),
                   purpose);
}

gk_status gk_memory_take(gk_context *ctx, gk_memory *memory, gk_buffer *buffer, size_t bytes) {
    return allocate(ctx, memory, buffer, bytes, "the rollout's scratch");
}

gk_status gk_memory_ensure(gk_context *ctx, gk_memory *memory, gk_buffer_name name, size_t bytes) {
    gk_buffer *buffer = &memory->buffers[name];
    if (buffer->bytes >= bytes) return GK_OK;
    gk_memory_give(memory, buffer);
    memory->moves += name < GK_CHUNK_INPUT;
    return gk_memory_take(ctx, memory, buffer, bytes);
}

gk_status gk_memory_grow_arena(gk_context *ctx, gk_memory *memory, const gk_model *m, gk_tree *tree, int32_t pages) {
    const size_t old_pages = (size_t)tree->cache.page_count;
    gk_buffer arena = {0}, old = memory->buffers[GK_ARENA];
    GK_TRY(allocate(ctx, memory, &arena, (size_t)pages * m->page_bytes, "the KV cache (kv_cache_bytes)"));
    gk_status status = GK_OK;
    for (int32_t i = 0; old.data && status == GK_OK && i < m->layer_count; i++) {
        const gk_attention *a = &m->layers[i].attention;
        if (!gk_holds_keys(&m->layers[i])) continue;
        status =
            ctx->backend->copy(ctx, (char *)arena.data + a->cache_at * (size_t)pages,
                               (char *)old.data + a->cache_at * old_pages, old_pages * gk_page_bytes(m, a->slides));
    }
    if (status == GK_OK) status = gk_tree_grow(ctx, tree, pages);
    if (status == GK_OK) {
        memory->buffers[GK_ARENA] = arena;
        memory->moves++;
    }
    gk_memory_give(memory, status == GK_OK ? &old : &arena);
    return status;
}

void gk_memory_release(gk_memory *memory) {
    for (int name = 0; name < GK_BUFFER_COUNT; name++) gk_memory_give(memory, &memory->buffers[name]);
}
