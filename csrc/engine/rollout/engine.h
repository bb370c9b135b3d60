/* The rollout loop: schedule, prefill, decode a burst, collect. Requests come and go between its turns. */
#ifndef GK_ENGINE_H
#define GK_ENGINE_H

#include "decode.h"
#include "sizing.h"

/* Starts zeroed but for `most_rows`, the first part of `sizing`, and the allocator. It must not move. */
typedef struct {
    int32_t most_rows; /* that will ever be asked for at once */
    gk_sizing sizing;
    gk_memory memory;

    gk_model model;
    gk_scheduler scheduler;
    gk_decoder decoder;
    int64_t ended; /* requests, so far */
} gk_engine;

/* Comes first, and again whenever the same weights lie elsewhere. What `m` points to stays the caller's. */
gk_status gk_engine_load(gk_context *ctx, gk_engine *e, const gk_model *m);
/* On success the request is the engine's until it is `ended`. */
gk_status gk_engine_submit(gk_context *ctx, gk_engine *e, gk_request *request);
/* One turn, while any request is left. A fault of one request ends that one, with its `status`. After any other failure
 * the caller cancels them all, and may then go on. */
gk_status gk_engine_turn(gk_context *ctx, gk_engine *e);
/* Ends a request, unless it has ended. */
void gk_engine_cancel(gk_engine *e, gk_request *request);
/* It must have no requests. */
void gk_engine_destroy(const gk_backend *backend, gk_engine *e);

#endif
