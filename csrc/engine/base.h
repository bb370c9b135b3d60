/* Memory layout and growing host arrays, for the whole engine. */
#ifndef GK_BASE_H
#define GK_BASE_H

#include "integers.h"
#include "kernels.h"

#include <stdlib.h>

/* Reserves `bytes` in a block being laid out, and returns their offset. */
static inline size_t gk_carve(size_t *block_bytes, size_t bytes) {
    size_t offset = *block_bytes;
    *block_bytes += (bytes + 255) / 256 * 256;
    return offset;
}

static inline gk_status gk_no_host_memory(gk_context *ctx) {
    (void)gk_fail(ctx, GK_NO_MEMORY, "out of host memory");
    return GK_NO_MEMORY;
}

/* A growing array. It starts zeroed, and its owner frees `at`. */
#define GK_ARRAY(type)                                                                                                 \
    struct {                                                                                                           \
        type *at; /* NOLINT(bugprone-macro-parentheses) */                                                             \
        int64_t count, capacity;                                                                                       \
    }

/* Makes room for `wanted` items, or returns the failure from the calling function. */
#define GK_RESERVE(ctx, array, wanted)                                                                                 \
    do {                                                                                                               \
        if ((wanted) > (array).capacity) {                                                                             \
            int64_t gk_capacity = gk_max((wanted), 2 * (array).capacity);                                              \
            void *gk_grown = realloc((array).at, (size_t)gk_capacity * sizeof((array).at[0]));                         \
            if (!gk_grown) return gk_no_host_memory(ctx);                                                              \
            (array).at = gk_grown;                                                                                     \
            (array).capacity = gk_capacity;                                                                            \
        }                                                                                                              \
    } while (0)

#define GK_PUSH(ctx, array, value)                                                                                     \
    do {                                                                                                               \
        GK_RESERVE(ctx, array, (array).count + 1);                                                                     \
        (array).at[(array).count++] = (value);                                                                         \
    } while (0)

#define GK_BYTES(array) ((size_t)(array).count * sizeof((array).at[0]))

#endif
