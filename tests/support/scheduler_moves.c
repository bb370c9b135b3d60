/* Drives the scheduler as a rollout does, with random sizes, bursts, endings and growth of the cache, and checks its
 * accounts after every move. test_scheduler.py compiles it. Usage: scheduler_moves FIRST_SEED END_SEED */
#include "engine/scheduler.h"

#include <stdio.h>

enum { MOST_PROMPTS = 6, MOST_GROUP = 7, MOST_PAGES = 64, MOST_ROWS = 12, LONGEST_PROMPT = 70, LONGEST_RESPONSE = 90 };

static struct { long joins, forks, finishes, preemptions, growths, spares, refusals, abandoned; } seen;
static unsigned long seed;
static uint64_t state;
static const int32_t tokens[LONGEST_PROMPT];

static void check(bool holds, const char *claim) {
    if (holds) return;
    (void)fprintf(stderr, "seed %lu: it is not so that %s\n", seed, claim);
    exit(1);
}

static int32_t between(int32_t low, int32_t high) {
    state = state * 6364136223846793005U + 1442695040888963407U;
    return low + (int32_t)((state >> 33) % (uint64_t)(high - low + 1));
}

static void own(int *owners, int32_t count, int32_t index) {
    check(index >= 0 && index < count, "pages and seats are in range");
    owners[index]++;
}

static void own_pages(int *owners, const gk_cache *cache, const gk_sequence *sequence) {
    check(sequence->pages.count >= gk_pages_for(sequence->length), "a sequence has pages for its tokens");
    for (int64_t i = 0; i < sequence->pages.count; i++) own(owners, cache->page_count, sequence->pages.at[i]);
}

static void check_pages(const gk_scheduler *s, const gk_prompt *prompts, int32_t prompt_count) {
    int owners[MOST_PAGES] = {0};
    for (int64_t i = 0; i < s->cache.free_pages.count; i++) own(owners, s->cache.page_count, s->cache.free_pages.at[i]);
    for (const gk_prompt *prompt = prompts; prompt < prompts + prompt_count; prompt++) {
        int32_t forks = 0;
        for (const gk_sample *sample = s->samples; sample < s->samples + s->sample_count; sample++) {
            if (sample->prompt != prompt || !sample->sequence) continue;
            check(sample->sequence->parent == prompt->sequence, "a sample continues its own prompt");
            own_pages(owners, &s->cache, sample->sequence);
            forks++;
        }
        check((prompt->sequence != NULL) == (forks > 0 || prompt == s->spare), "only prompts in use are cached");
        check(prompt->sequence || !prompt->stored, "an evicted prompt will be computed again");
        if (!prompt->sequence) continue;
        check(prompt->sequence->references == forks + 1, "a prompt counts its forks");
        own_pages(owners, &s->cache, prompt->sequence);
    }
    for (int32_t page = 0; page < s->cache.page_count; page++) {
        check(owners[page] > 0, "no page is lost");
        check(owners[page] < 2, "no page is owned twice");
    }
}

static void check_queue(const gk_scheduler *s) {
    int seats[MOST_ROWS] = {0};
    int64_t running = 0, preempted = s->preempted.count;
    check(s->running.count + s->preempted.count <= s->max_rows, "the lists never outgrow max_rows");
    for (int64_t i = 0; i < s->free_seats.count; i++) own(seats, s->max_rows, s->free_seats.at[i]);
    for (int32_t index = 0; index < s->next; index++) {
        const gk_sample *sample = &s->samples[index];
        check((sample->sequence != NULL) == (sample->state == GK_ROW_LIVE), "only running samples hold pages");
        if (sample->state == GK_ROW_LIVE) {
            check(running < s->running.count && s->running.at[running++] == index, "running samples are in order");
            check(preempted == s->preempted.count, "every running sample precedes every waiting one");
            own(seats, s->max_rows, sample->seat);
        } else if (sample->state == GK_ROW_IDLE) {
            check(preempted > 0 && s->preempted.at[--preempted] == index, "preempted samples wait in order");
        }
    }
    check(running == s->running.count && preempted == 0, "the lists hold no other samples");
    for (int32_t seat = 0; seat < s->max_rows; seat++) check(seats[seat] == 1, "each seat is free or taken once");
}

/* Each running sample draws `steps` tokens, or ends before that. */
static int32_t burst(gk_scheduler *s, int32_t steps, int32_t mean_length) {
    int32_t finished = 0;
    for (int64_t i = 0; i < s->running.count; i++) {
        gk_sample *sample = &s->samples[s->running.at[i]];
        check(sample->sequence->length == sample->draws.count, "a sample keeps its draws through preemption");
        int64_t end = gk_min(sample->draws.count + steps, s->max_new_tokens);
        check(sample->sequence->pages.count >= gk_pages_for(end), "a running sample has pages for the whole burst");
        while (sample->draws.count < end && sample->state == GK_ROW_LIVE) {
            if (++sample->draws.count == s->max_new_tokens) sample->state = GK_ROW_FULL;
            if (between(1, mean_length) == 1) sample->state = GK_ROW_EOS;
        }
        sample->sequence->length = (int32_t)sample->draws.count;
        sample->prompt->stored = true;
        finished += sample->state != GK_ROW_LIVE;
    }
    return finished;
}

/* Whether the earliest unfinished sample could draw a token if it had the cache to itself. */
static bool earliest_fits(const gk_scheduler *s) {
    const gk_sample *sample = s->samples;
    while (sample->state != GK_ROW_IDLE && sample->state != GK_ROW_LIVE) sample++;
    return gk_pages_for(sample->prompt->length - 1) + gk_pages_for(sample->draws.count + 1) <= s->cache.page_count;
}

static void run(gk_context *ctx, gk_scheduler *s, const gk_prompt *prompts, int32_t prompt_count) {
    int32_t mean_length = between(1, 200), moves = between(0, 4) ? INT32_MAX : between(1, 20), finished = 0;
    while (finished < s->sample_count) {
        if (moves-- == 0) { /* as by Ctrl-C */
            seen.abandoned++;
            return;
        }
        if (between(0, 40) == 0 && s->cache.page_count < MOST_PAGES) {
            check(gk_cache_grow(ctx, &s->cache, between(s->cache.page_count + 1, MOST_PAGES)) == GK_OK, "it grows");
            seen.growths++;
        }
        int32_t asked = between(1, GK_BURST), steps = asked, joined = 0;
        bool fits = earliest_fits(s), roomy = gk_scheduler_pages_wanted(s, steps) <= s->cache.page_count;
        int64_t preemptions = s->preemptions;
        gk_status status = gk_scheduler_fill(ctx, s, &steps, &joined);
        check(status == (fits ? GK_OK : GK_NO_MEMORY), "a request is refused only if one sequence doesn't fit");
        check_pages(s, prompts, prompt_count);
        check_queue(s);
        if (!fits) {
            seen.refusals++;
            return;
        }
        check(s->running.count > 0 && steps >= 1 && steps <= asked, "every burst makes progress");
        check(!roomy || s->preemptions == preemptions, "a cache of the size wanted preempts nothing");
        for (int64_t i = joined; i < s->running.count; i++) {
            seen.joins++;
            seen.forks += s->samples[s->running.at[i]].prompt->stored;
        }
        int32_t ended = burst(s, steps, mean_length);
        finished += ended;
        seen.finishes += ended;
        gk_scheduler_retire(s);
        seen.spares += s->spare != NULL;
        check_pages(s, prompts, prompt_count);
        check_queue(s);
    }
    check(s->cache.free_pages.count == s->cache.page_count, "every page is free at the end");
}

static void run_random_request(void) {
    gk_prompt prompts[MOST_PROMPTS];
    gk_sample *samples = calloc((size_t)MOST_PROMPTS * MOST_GROUP, sizeof *samples);
    check(samples != NULL, "there is memory");
    int32_t prompt_count = between(1, MOST_PROMPTS), sample_count = 0;
    for (int32_t p = 0; p < prompt_count; p++) {
        prompts[p] = (gk_prompt){.tokens = tokens, .length = between(0, 5) ? between(1, LONGEST_PROMPT) : 1};
        for (int32_t n = between(1, MOST_GROUP); n > 0; n--)
            samples[sample_count++] = (gk_sample){.prompt = &prompts[p]};
    }
    gk_context ctx = {0};
    gk_scheduler s;
    int32_t rows = between(1, MOST_ROWS), longest = between(1, LONGEST_RESPONSE);
    check(gk_scheduler_init(&ctx, &s, samples, sample_count, rows, longest) == GK_OK, "it starts");
    check(gk_cache_grow(&ctx, &s.cache, between(1, MOST_PAGES / 2)) == GK_OK, "it grows");
    run(&ctx, &s, prompts, prompt_count);
    seen.preemptions += s.preemptions;
    gk_scheduler_destroy(&s);
    for (int32_t i = 0; i < sample_count; i++) {
        check(!samples[i].sequence && !samples[i].prompt->sequence, "destroying it releases every sequence");
    }
    free(samples);
}

int main(int argc, char **argv) {
    check(argc == 3, "it was given a first seed and an end");
    for (seed = strtoul(argv[1], NULL, 10); seed < strtoul(argv[2], NULL, 10); seed++) {
        state = seed * 0x9E3779B97F4A7C15U;
        run_random_request();
    }
    printf("joins %ld forks %ld finishes %ld preemptions %ld growths %ld spares %ld refusals %ld abandoned %ld\n",
           seen.joins, seen.forks, seen.finishes, seen.preemptions, seen.growths, seen.spares, seen.refusals,
           seen.abandoned);
    return 0;
}
