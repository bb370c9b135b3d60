/* The engine's device memory. All of it comes from the caller's allocator, and goes back there. */
#ifndef GK_BUFFERS_H
#define GK_BUFFERS_H

#include "engine/model.h"
#include "tree.h"

typedef struct {
    void *data;  /* aligned to 256 on a GPU */
    void *owner; /* the allocator's own */
    size_t bytes;
} gk_buffer;

/* Memory is used and released in the order of the context's stream. */
typedef struct {
    /* GK_NO_MEMORY is an answer that the engine may work around. */
    gk_status (*allocate)(void *user, gk_buffer *buffer, size_t bytes);
    void (*release)(void *user, gk_buffer *buffer);
    void *user;
} gk_allocator;

typedef enum {
    GK_ARENA,       /* the KV cache */
    GK_WORKSPACE,   /* activations */
    GK_ROW_STATE,   /* what the sampler keeps between steps */
    GK_PLAN,        /* a decode step's items, pages and partial results */
    GK_CHUNK_INPUT, /* the indices and plan of a prefill chunk, or of a shift. No graph has its address, nor the next's
                     */
    GK_SEEN,        /* for each seat, the tokens that the repetition penalty applies to */
    GK_BUFFER_COUNT
} gk_buffer_name;

typedef struct {
    gk_allocator allocator;
    gk_buffer buffers[GK_BUFFER_COUNT];
    int64_t moves; /* times that an address in a step graph has changed */
} gk_memory;

static inline char *gk_memory_at(const gk_memory *memory, gk_buffer_name name) { return memory->buffers[name].data; }

/* Scratch that the caller keeps, and gives back. */
gk_status gk_memory_take(gk_context *ctx, gk_memory *memory, gk_buffer *buffer, size_t bytes);
void gk_memory_give(gk_memory *memory, gk_buffer *buffer);

/* Makes a buffer at least this large. If it has to grow, its contents are lost. */
gk_status gk_memory_ensure(gk_context *ctx, gk_memory *memory, gk_buffer_name name, size_t bytes);
/* Moves the cache into a larger arena. If that fails, the old one is intact. */
gk_status gk_memory_grow_arena(gk_context *ctx, gk_memory *memory, const gk_model *m, gk_tree *tree, int32_t pages);
void gk_memory_release(gk_memory *memory);

#endif
