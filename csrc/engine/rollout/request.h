/* What one caller asks of the engine, and gets from it. */
#ifndef GK_REQUEST_H
#define GK_REQUEST_H

#include "buffers.h"

/* String i is bytes[ends[i - 1] .. ends[i]), with ends[-1] taken as 0. Host memory. */
typedef struct {
    const uint8_t *bytes;
    const int32_t *ends;
    int32_t count;
} gk_strings;

/* The cache holds a prompt without its last token. That token is each sample's first decode input, so a sample can join
 * a cached prompt at any time, and prefill needs no LM head. */
typedef struct {
    const int32_t *tokens;
    int32_t length;  /* 1 or more */
    int32_t padding; /* tokens before `tokens`, which only the repetition penalty sees */

    gk_sequence path;          /* its nodes, while any of its samples runs */
    int32_t running;           /* samples */
    bool counted;              /* in cached_tokens */
    GK_ARRAY(int16_t) choices; /* of experts, for each token but the last. -1 in a layer that prefill skips */
} gk_prompt;

typedef struct gk_sample {
    struct gk_request *request;
    gk_prompt *prompt;
    uint64_t seed;
    int32_t id; /* keys its noise, with the seed */
    float temperature;
    int32_t max_new_tokens;

    GK_ARRAY(gk_draw) draws;
    GK_ARRAY(int16_t) choices; /* of experts: the request's layers x top_k for each draw */
    gk_row_state state;        /* idle while it waits. GK_ROW_EOS is also for a stop string */
    struct gk_sample *next;    /* while it waits */
    gk_sequence own;           /* while it runs */
    int32_t seat;              /* below max_rows, and its own while it runs */
    bool ready;                /* it runs, and the cache has its keys and its state */
    /* While it runs, with recurrent layers: the pages of its state, and if the tree is to keep what it computes, of a
     * copy from when it had `marked` tokens. That is 0 or a multiple of GK_PAGE. */
    int32_t *live_state, *mark, marked;
} gk_sample;

/* Kept current, so that the context's `interrupted` hook can report progress. */
typedef struct {
    int64_t finished, tokens, prefill_tokens, cached_tokens, steps, preemptions, cache_bytes;
    int64_t unused;  /* of max_new_tokens, by the finished samples */
    int64_t step_ns; /* of a step in the fastest burst */
} gk_rollout_stats;

/* The caller fills in the first part of this, of each prompt and of each sample, and zeroes the rest. */
typedef struct gk_request {
    gk_prompt *prompts;
    gk_sample *samples;
    int32_t prompt_count, sample_count;
    gk_sampling sampling;        /* but for what a sample has, and for the pointers */
    const int32_t *eos, *biased; /* host: tokens */
    const float *biases;         /* host: for each of `biased` */
    int32_t bias_count;
    gk_strings stops, spellings;

    int32_t sparse_layers, top_k; /* the model's */
    gk_buffer tables;             /* what `sampling` points to */
    gk_rollout_stats stats;
    bool spoiled;  /* the last burst gave it logits that are not finite */
    bool on_trial; /* its next burst shows whether that was its own fault */
    bool ended;
    gk_status status;
    char error[GK_ERROR_BYTES];
} gk_request;

/* The sample's token at this position of the whole sequence. */
static inline int32_t gk_sample_token(const gk_sample *sample, int64_t position) {
    const gk_prompt *prompt = sample->prompt;
    return position < prompt->length ? prompt->tokens[position] : sample->draws.at[position - prompt->length].token;
}

/* Its token at `index` of its own pages: the prompt's last token, then its draws. */
static inline int32_t gk_sample_input(const gk_sample *sample, int64_t index) {
    return gk_sample_token(sample, sample->prompt->length - 1 + index);
}

/* The choices at this position of the whole sequence, of a model with experts. */
static inline const int16_t *gk_sample_choices(const gk_sample *sample, int64_t position) {
    const int64_t width = (int64_t)sample->request->sparse_layers * sample->request->top_k;
    const int64_t own = position - (sample->prompt->length - 1);
    return own < 0 ? sample->prompt->choices.at + position * width : sample->choices.at + own * width;
}

static inline int64_t gk_prompt_pages(const gk_prompt *prompt) { return gk_pages_for(prompt->length - 1); }
/* The full pages that two prompts have in common. `a` may be NULL. */
int64_t gk_pages_in_common(const gk_prompt *a, const gk_prompt *b);

/* Links the samples by `next` in the order of their prompts' tokens, so that what is shared is in the cache at once. */
gk_status gk_request_order(gk_context *ctx, gk_request *request, gk_sample **first);
/* Checks the tokens, and puts the EOS tokens and the bias on the device. */
gk_status gk_request_prepare(gk_context *ctx, gk_request *request, const gk_model *m, gk_memory *memory);
/* Frees the draws, the samples and the prompts of a request that no engine has. */
void gk_request_destroy(gk_request *request);

#endif
