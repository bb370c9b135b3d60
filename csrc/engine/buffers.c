#include "buffers.h"

static void release(gk_memory *memory, gk_buffer *buffer) {
    if (buffer->owner) memory->allocator.release(memory->allocator.user, buffer);
    *buffer = (gk_buffer){0};
}

static gk_status allocate(gk_context *ctx, gk_memory *memory, gk_buffer *buffer, size_t bytes, const char *purpose) {
    gk_status status = memory->allocator.allocate(memory->allocator.user, buffer, bytes);
    if (status == GK_OK) return GK_OK;
    return gk_fail(ctx, status, "out of memory: %.1f MiB for %s could not be allocated", (double)bytes / (1 << 20),
                   purpose);
}

gk_status gk_memory_ensure(gk_context *ctx, gk_memory *memory, gk_buffer_name name, size_t bytes) {
    gk_buffer *buffer = &memory->buffers[name];
    if (buffer->bytes >= bytes) return GK_OK;
    release(memory, buffer);
    memory->moves += name != GK_CHUNK_INPUT;
    return allocate(ctx, memory, buffer, bytes, "the rollout's scratch");
}

gk_status gk_memory_grow_arena(gk_context *ctx, gk_memory *memory, const gk_model *m, gk_cache *cache, int32_t pages) {
    size_t old_layer = (size_t)cache->page_count * gk_page_bytes(m), new_layer = (size_t)pages * gk_page_bytes(m);
    gk_buffer arena = {0}, old = memory->buffers[GK_ARENA];
    GK_TRY(allocate(ctx, memory, &arena, new_layer * (size_t)m->layer_count, "the KV cache (kv_cache_bytes)"));
    memory->buffers[GK_ARENA] = arena;
    memory->moves++;
    gk_status status = GK_OK;
    for (size_t layer = 0; old.data && status == GK_OK && layer < (size_t)m->layer_count; layer++) {
        status = ctx->backend->copy(ctx, (char *)arena.data + layer * new_layer, (char *)old.data + layer * old_layer,
                                    old_layer);
    }
    release(memory, &old);
    return status == GK_OK ? gk_cache_grow(ctx, cache, pages) : status;
}

void gk_memory_release(gk_memory *memory) {
    for (int name = 0; name < GK_BUFFER_COUNT; name++) release(memory, &memory->buffers[name]);
}
