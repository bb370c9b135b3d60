/* What every part of the contract in kernels.h shares: statuses, dtypes, sizes, and where a call runs. */
#ifndef GK_CONTEXT_H
#define GK_CONTEXT_H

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
    GK_PAGE = 16,           /* keys in a cache page: one tensor-core step */
    GK_NARROW_QUERIES = 16, /* in one MMA */
    GK_BURST = 16,          /* most decode steps between two looks by the host */
    GK_TILE_QUERIES = 64,   /* most queries in one decode attention item */
    GK_MAX_HEAD_DIM = 512,  /* a GPU takes multiples of 16 */
    GK_NARROW_HEAD = 128,   /* a wider head is cut into slices of this size */
    GK_SUM_TILE = 128,      /* logits in one gk_tile_sum */
    GK_CUDA_ALIGN = 16,     /* bytes, for pointers and row strides */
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
    int processors;          /* multiprocessors, or threads */
    int shared_bytes;        /* of a multiprocessor */
    double bytes_per_second; /* of a GPU's memory, by its clock and bus */
    int capability;          /* 90 for sm_90; 0 on the CPU */
    bool capturing;          /* ops are being recorded into a step graph */
    int outer_device;        /* current before `open` */
    void *outer_stream;

    char error[GK_ERROR_BYTES]; /* the cause of the last status other than GK_OK */
} gk_context;

/* Records the message in the context and returns `status`. */
__attribute__((format(printf, 3, 4))) gk_status gk_fail(gk_context *ctx, gk_status status, const char *format, ...);

#ifdef __cplusplus
}
#endif

#endif
