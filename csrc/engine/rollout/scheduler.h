/* Decides which samples decode next. It knows pages and lengths, and no tensors.
 *
 * Samples run in order: the earliest waiting one joins when there is room, and the latest running one is preempted when
 * there is none. So every running sample precedes every waiting one, and unless one is retried, the samples of a
 * prompt, and those of a request, are adjacent. No decision depends on timing. */
#ifndef GK_SCHEDULER_H
#define GK_SCHEDULER_H

#include "request.h"
#include "tree.h"

typedef struct {
    gk_tree tree;
    int32_t max_rows;
    bool marks;           /* samples have a `mark`. Set before it is used */
    int32_t most_running; /* so far */
    GK_ARRAY(gk_sample *) running;
    gk_sample *first, *last; /* that wait */
    int64_t unfinished;      /* samples that run or wait */
    GK_ARRAY(int32_t) free_seats;
    int64_t changes; /* to `running` */
} gk_scheduler;

/* `s` starts zeroed, and its cache has no pages. */
gk_status gk_scheduler_init(gk_context *ctx, gk_scheduler *s, int32_t max_rows);
/* It must have no samples. */
void gk_scheduler_destroy(gk_scheduler *s);

/* Queues samples that gk_request_order has linked. */
void gk_scheduler_add(gk_scheduler *s, gk_sample *first);
/* Forgets a request's samples, and frees their pages. */
void gk_scheduler_drop(gk_scheduler *s, const gk_request *request);

/* The size of cache in which a full batch could take `steps` more steps, and with `keeps`, evict nothing. It stops
 * counting once that is more than `enough`. */
int64_t gk_scheduler_pages_wanted(gk_scheduler *s, int32_t steps, bool keeps, int64_t enough);
/* Leaves at least one sample running, each with pages for `*steps` steps, which it may lower. If it fails for a sample
 * that the cache is too small for, it sets `*blamed`. */
gk_status gk_scheduler_fill(gk_context *ctx, gk_scheduler *s, int32_t *steps, gk_request **blamed);

/* That a running sample has for recurrent layers. */
static inline int64_t gk_sample_state_pages(const gk_scheduler *s) {
    return (int64_t)s->tree.state_pages * (1 + s->marks);
}

/* The keys in the last page of a running sample's prompt, if that is not full. */
static inline int32_t gk_tail_keys(const gk_sample *sample) { return sample->own.parent->length % GK_PAGE; }

/* The own pages that an ended sample can give to the tree, once its keys have been shifted by the tail's. */
static inline int32_t gk_pages_to_graft(const gk_sample *sample) {
    const bool ended = sample->state == GK_ROW_EOS || sample->state == GK_ROW_FULL;
    return ended ? (gk_tail_keys(sample) + sample->own.length) / GK_PAGE : 0;
}

/* The sample has been decoded from `before` own tokens to `after`, which may be more than it keeps. */
void gk_note_mark(gk_sample *sample, int32_t before, int32_t after);

/* Puts the unfinished samples of the running requests that are `on_trial` back at the head of the queue. Such a request
 * then joins in a turn in which no other does. */
void gk_scheduler_retry(gk_scheduler *s);
/* Drops the running samples that are no longer live. With `graft`, the tree keeps what they computed. */
void gk_scheduler_retire(gk_scheduler *s, bool graft);

#endif
