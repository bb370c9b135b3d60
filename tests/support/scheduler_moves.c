/* Drives the scheduler and its tree as the engine does, with random requests, bursts, endings, cancellations and growth
 * of the cache, and checks the accounts after every move. A key is a hash of the tokens up to it, so a page that serves
 * the wrong sequence shows. A recurrent state is that hash too, in each of its pages. test_scheduler.py compiles it.
 * Usage: scheduler_moves FIRST_SEED END_SEED */
#include "engine/rollout/states.h"

#include <stdio.h>
#include <string.h>

enum { MOST_REQUESTS = 8, MOST_PROMPTS = 3, MOST_GROUP = 4, MOST_PAGES = 64, MOST_ROWS = 12 };
enum { LONGEST_PROMPT = 120, LONGEST_RESPONSE = 70 };

static struct {
    long inserts, forks, hits, grafts, evictions, preemptions, cancels, growths, refusals, retries, snapshots, resumes,
        marks, recomputes;
} seen;
static unsigned long seed;
static uint64_t state;

typedef struct {
    gk_request request;
    gk_prompt prompts[MOST_PROMPTS];
    gk_sample samples[MOST_PROMPTS * MOST_GROUP];
    int32_t tokens[MOST_PROMPTS][LONGEST_PROMPT];
    gk_draw draws[MOST_PROMPTS * MOST_GROUP][LONGEST_RESPONSE];
} job;

static gk_context ctx;
static gk_scheduler s;
static job jobs[MOST_REQUESTS];
static int job_count;
static uint64_t keys[MOST_PAGES * GK_PAGE];

static void check(bool holds, const char *claim) {
    if (holds) return;
    (void)fprintf(stderr, "seed %lu: it is not so that %s\n", seed, claim);
    exit(1);
}

static int32_t between(int32_t low, int32_t high) {
    state = state * 6364136223846793005U + 1442695040888963407U;
    return low + (int32_t)((state >> 33) % (uint64_t)(high - low + 1));
}

static uint64_t next_key(uint64_t key, int32_t token) { return (key + (uint64_t)token + 1) * 0x9E3779B97F4A7C15U; }

static uint64_t *key_at(const gk_sample *sample, int32_t position) {
    const gk_sequence *path = sample->own.parent;
    return &keys[position < path->length ? gk_slot(path, position) : gk_slot(&sample->own, position - path->length)];
}

static void own(int *owners, int32_t count, int32_t index) {
    check(index >= 0 && index < count, "pages and seats are in range");
    owners[index]++;
}

static void own_state(int *owners, const int32_t *pages) {
    for (int32_t i = 0; pages && i < s.tree.state_pages; i++) own(owners, s.tree.cache.page_count, pages[i]);
}

static void write_state(const int32_t *pages, uint64_t value) {
    for (int32_t i = 0; pages && i < s.tree.state_pages; i++) keys[(int64_t)pages[i] * GK_PAGE] = value;
}

static uint64_t read_state(const int32_t *pages) {
    for (int32_t i = 1; i < s.tree.state_pages; i++)
        check(keys[(int64_t)pages[i] * GK_PAGE] == keys[(int64_t)pages[0] * GK_PAGE], "a state's pages are its own");
    return keys[(int64_t)pages[0] * GK_PAGE];
}

static void check_idle_order(const gk_tree *tree) {
    bool passed[MOST_PAGES] = {0};
    int32_t count = 0;
    for (int32_t page = tree->idle ? tree->oldest : GK_NO_PAGE; page != GK_NO_PAGE; page = tree->nodes.at[page].newer) {
        const gk_node *node = &tree->nodes.at[page];
        check(node->stored && node->holders == 0 && !passed[page], "the idle list holds idle nodes, once each");
        check(node->parent == GK_NO_PAGE || !passed[node->parent], "a child is evicted before its parent");
        passed[page] = true, count++;
    }
    check(count == tree->idle, "the idle nodes are counted");
}

static void check_pages(void) {
    const gk_tree *tree = &s.tree;
    const int32_t count = tree->cache.page_count;
    int owners[MOST_PAGES] = {0}, holders[MOST_PAGES] = {0}, idle = 0, snapshots = 0;
    for (int32_t page = 0; page < count; page++) {
        own_state(owners, tree->nodes.at[page].snapshot);
        snapshots += tree->nodes.at[page].snapshot != NULL;
    }
    check(snapshots == tree->snapshots, "the snapshots are counted");
    for (int64_t i = 0; i < tree->cache.free_pages.count; i++) own(owners, count, tree->cache.free_pages.at[i]);
    for (int64_t i = 0; i < s.running.count; i++) {
        const gk_sequence *sequence = &s.running.at[i]->own, *path = sequence->parent;
        for (int64_t page = 0; page < sequence->pages.count; page++) own(owners, count, sequence->pages.at[page]);
        own_state(owners, s.running.at[i]->live_state), own_state(owners, s.running.at[i]->mark);
        int64_t first = 0;
        while (s.running.at[first]->own.parent != path) first++;
        if (first < i) continue;
        for (int64_t page = 0; page < path->pages.count; page++) own(holders, count, path->pages.at[page]);
    }
    for (int32_t page = 0; page < count; page++) {
        const gk_node *node = &tree->nodes.at[page];
        const bool is_node = node->holders > 0 || node->stored;
        check(node->holders == holders[page], "a node counts the paths through it");
        check(owners[page] + is_node > 0, "no page is lost");
        check(owners[page] + is_node < 2, "no page is owned twice");
        check(!node->stored || node->parent == GK_NO_PAGE || tree->nodes.at[node->parent].stored,
              "no node is orphaned");
        idle += is_node && node->holders == 0;
    }
    check(idle == tree->idle, "every node with no holder can be evicted");
    check_idle_order(tree);
}

static void check_queue(void) {
    int seats[MOST_ROWS] = {0};
    int64_t unfinished = 0, queued = s.running.count;
    for (int64_t i = 0; i < s.free_seats.count; i++) own(seats, s.max_rows, s.free_seats.at[i]);
    for (int64_t i = 0; i < s.running.count; i++) own(seats, s.max_rows, s.running.at[i]->seat);
    for (int32_t seat = 0; seat < s.max_rows; seat++) check(seats[seat] == 1, "each seat is free or taken once");
    for (const gk_sample *sample = s.first; sample; sample = sample->next, queued++) {
        check(sample->state == GK_ROW_IDLE && !sample->own.pages.at, "only running samples hold pages");
        check(sample->next || sample == s.last, "the queue knows its end");
    }
    for (const job *j = jobs; j < jobs + job_count; j++)
        unfinished += j->request.ended ? 0 : j->request.sample_count - j->request.stats.finished;
    check(queued == unfinished && queued == s.unfinished, "every unfinished sample runs or waits");
}

/* Most prompts go on from some point of an earlier sample. */
static void make_prompt(gk_prompt *prompt, int32_t *tokens) {
    int32_t length = 0;
    if (job_count > 0 && between(0, 3)) {
        const gk_request *earlier = &jobs[between(0, job_count - 1)].request;
        const gk_sample *sample = &earlier->samples[between(0, earlier->sample_count - 1)];
        const int32_t whole = (int32_t)gk_min(sample->prompt->length + sample->draws.count, LONGEST_PROMPT);
        for (int32_t end = between(0, 1) ? whole : between(0, whole); length < end; length++)
            tokens[length] = gk_sample_token(sample, length);
    }
    for (int32_t more = between(length == 0, 40); more > 0 && length < LONGEST_PROMPT; more--)
        tokens[length++] = between(0, 15) == 0;
    *prompt = (gk_prompt){.tokens = tokens, .length = length};
}

static void submit(void) {
    job *j = &jobs[job_count];
    gk_request *r = &j->request;
    *r = (gk_request){.prompts = j->prompts, .samples = j->samples, .prompt_count = between(1, MOST_PROMPTS)};
    for (int32_t p = 0; p < r->prompt_count; p++) {
        make_prompt(&j->prompts[p], j->tokens[p]);
        for (int32_t n = between(1, MOST_GROUP); n > 0; n--, r->sample_count++) {
            j->samples[r->sample_count] = (gk_sample){.request = r,
                                                      .prompt = &j->prompts[p],
                                                      .max_new_tokens = between(1, LONGEST_RESPONSE),
                                                      .draws.at = j->draws[r->sample_count]};
        }
    }
    gk_sample *first = NULL;
    check(gk_request_order(&ctx, r, &first) == GK_OK, "there is memory");
    gk_scheduler_add(&s, first);
    job_count++;
}

static void cancel(gk_request *request) {
    gk_scheduler_drop(&s, request);
    request->ended = true;
}

/* All the samples that are not ready, as one chunk. The runs of a level go in no fixed order. */
static void prefill_states(bool fails) {
    static int32_t inputs[MOST_ROWS * (LONGEST_PROMPT + LONGEST_RESPONSE)];
    gk_state_plan plan = {0};
    int32_t rows = 0;
    for (int64_t i = 0; i < s.running.count; i++) {
        const gk_sample *sample = s.running.at[i];
        if (sample->ready) continue;
        const gk_sequence *path = sample->own.parent;
        const int64_t known = gk_resumable_pages(&s.tree, path);
        seen.resumes += known > 0;
        seen.recomputes += known < path->pages.count && s.tree.nodes.at[path->pages.at[known]].stored;
        check(gk_plan_state(&ctx, &plan, &s, sample, rows) == GK_OK, "there is memory");
        for (int64_t at = gk_min(path->length, known * GK_PAGE); at < path->length + sample->own.length; at++)
            inputs[rows++] = gk_sample_token(sample, at);
    }
    check(gk_order_runs(&ctx, &plan) == GK_OK, "there is memory");
    for (int32_t level = 0, first = 0; !fails && level < plan.level_ends.count; first = plan.level_ends.at[level++]) {
        const int32_t count = plan.level_ends.at[level] - first, turn = between(0, count);
        for (int32_t i = 0; i < count; i++) {
            const gk_delta_run run = plan.runs.at[first + (i + turn) % count];
            uint64_t value = run.from < 0 ? 0 : read_state(plan.pages.at + run.from);
            for (int32_t row = run.first; row < run.first + run.count; row++) value = next_key(value, inputs[row]);
            write_state(plan.pages.at + run.to, value);
        }
    }
    seen.snapshots += plan.pending.count;
    gk_clear_states(&plan, &s.tree, !fails);
    gk_state_plan_destroy(&plan);
}

static void prefill(gk_sample *sample) {
    const gk_sequence *path = sample->own.parent;
    uint64_t key = 0;
    for (int32_t i = 0; i < path->length + sample->own.length; i++) {
        key = next_key(key, gk_sample_token(sample, i));
        if (i >= path->length || !s.tree.nodes.at[path->pages.at[i / GK_PAGE]].stored) *key_at(sample, i) = key;
    }
    for (int64_t page = 0; page < path->pages.count; page++) {
        gk_node *node = &s.tree.nodes.at[path->pages.at[page]];
        *(!node->stored ? &seen.inserts : node->holders > 1 ? &seen.forks : &seen.hits) += 1;
        node->stored = true;
    }
    if (s.marks) gk_drop_superseded(&s.tree, path);
    sample->ready = true;
}

/* Attends to its history, then draws `steps` tokens or ends before that. */
static void decode(gk_sample *sample, int32_t steps, int32_t mean_length) {
    const int64_t end = gk_min(sample->draws.count + steps, sample->max_new_tokens);
    check(sample->own.length == sample->draws.count, "a sample keeps its draws through preemption");
    check(sample->own.pages.count >= gk_pages_for(end), "a running sample has pages for the whole burst");
    uint64_t key = 0;
    int32_t i = 0;
    for (; i < sample->own.parent->length + sample->own.length; i++)
        check(*key_at(sample, i) == (key = next_key(key, gk_sample_token(sample, i))), "a sample reads its own keys");
    check(!sample->live_state || read_state(sample->live_state) == key, "a sample has the state of its own tokens");
    const int32_t before = sample->own.length;
    for (; sample->draws.count < end && sample->state == GK_ROW_LIVE; i++, sample->own.length++) {
        *key_at(sample, i) = key = next_key(key, gk_sample_token(sample, i));
        write_state(sample->live_state, key);
        if ((i + 1) % GK_PAGE == 0) write_state(sample->mark, key);
        sample->draws.at[sample->draws.count++].token = between(0, 15) == 0;
        if (sample->draws.count == sample->max_new_tokens) sample->state = GK_ROW_FULL;
        if (between(1, mean_length) == 1) sample->state = GK_ROW_EOS;
    }
    /* The host may find a stop string some steps after the device has passed it. */
    const int32_t beyond = sample->state == GK_ROW_EOS ? between(0, (int32_t)(end - sample->draws.count)) : 0;
    if ((i + beyond) / GK_PAGE > i / GK_PAGE) write_state(sample->mark, 1);
    gk_note_mark(sample, before, sample->own.length + beyond);
    seen.marks += sample->mark && sample->marked > 0 && sample->state != GK_ROW_LIVE;
    sample->request->stats.finished += sample->state != GK_ROW_LIVE;
}

static void shift(const gk_sample *sample) {
    const int32_t first = sample->own.parent->length - gk_tail_keys(sample);
    for (int32_t i = gk_pages_to_graft(sample) * GK_PAGE; i-- > 0;)
        keys[gk_slot(&sample->own, i)] = *key_at(sample, first + i);
    seen.grafts += gk_pages_to_graft(sample);
}

static int64_t preemptions(void) {
    int64_t sum = 0;
    for (const job *j = jobs; j < jobs + job_count; j++) sum += j->request.stats.preemptions;
    return sum;
}

static bool cannot_fit(const gk_request *request) {
    bool found = false;
    for (const gk_sample *sample = request->samples; sample < request->samples + request->sample_count; sample++)
        found |= gk_prompt_pages(sample->prompt) + gk_pages_for(sample->draws.count + 1) + gk_sample_state_pages(&s) >
                 s.tree.cache.page_count;
    return found;
}

static int64_t stored_nodes(void) {
    int64_t count = 0;
    for (int64_t page = 0; page < s.tree.nodes.count; page++) count += s.tree.nodes.at[page].stored;
    return count;
}

static void turn(int32_t mean_length, bool keeps) {
    const int32_t asked = between(1, GK_BURST), pages = s.tree.cache.page_count;
    const bool roomy = gk_scheduler_pages_wanted(&s, asked, false, pages) <= pages;
    const bool spacious = gk_scheduler_pages_wanted(&s, asked, true, pages) <= pages;
    const int64_t preempted = preemptions(), stored = stored_nodes();
    int32_t steps = asked;
    gk_request *blamed = NULL;
    const gk_status status = gk_scheduler_fill(&ctx, &s, &steps, &blamed);
    check_pages();
    check(!roomy || preemptions() == preempted, "a cache of the size wanted preempts nothing");
    check(!spacious || s.tree.state_pages > 0 || stored_nodes() == stored,
          "a cache of the size wanted for keeping evicts nothing");
    seen.evictions += stored - stored_nodes();
    if (status != GK_OK) {
        check(status == GK_NO_MEMORY && blamed && cannot_fit(blamed), "a request fails only if a sequence can't fit");
        seen.refusals++;
        cancel(blamed);
        return;
    }
    check(s.running.count > 0 && steps >= 1 && steps <= asked, "every burst makes progress");
    const bool fails = between(0, 30) == 0;
    if (s.tree.state_pages > 0) prefill_states(fails);
    if (fails) return;
    for (int64_t i = 0; i < s.running.count; i++) {
        if (!s.running.at[i]->ready) prefill(s.running.at[i]);
    }
    for (int64_t i = 0; i < s.running.count; i++) decode(s.running.at[i], steps, mean_length);
    for (int64_t i = 0; i < s.running.count; i++) s.running.at[i]->request->on_trial = false;
    if (between(0, 40) == 0) { /* as after logits that are not finite */
        s.running.at[between(0, (int32_t)s.running.count - 1)]->request->on_trial = true;
        gk_scheduler_retry(&s);
        seen.retries++;
    }
    for (int64_t i = 0; keeps && i < s.running.count; i++) shift(s.running.at[i]);
    gk_scheduler_retire(&s, keeps);
}

static void run_random_engine(void) {
    const int32_t mean_length = between(1, 200), requests = between(1, MOST_REQUESTS);
    const bool keeps = between(0, 3);
    s = (gk_scheduler){0}, job_count = 0;
    s.tree.state_pages = between(0, 1) * between(1, 3), s.marks = keeps && s.tree.state_pages > 0;
    memset(keys, 0, sizeof keys);
    check(gk_scheduler_init(&ctx, &s, between(1, MOST_ROWS)) == GK_OK, "it starts");
    check(gk_tree_grow(&ctx, &s.tree, between(1, MOST_PAGES)) == GK_OK, "it grows");
    while (job_count < requests || s.unfinished > 0) {
        const int32_t move = between(0, 59), pages = s.tree.cache.page_count;
        if (job_count < requests && (s.unfinished == 0 || move < 4)) {
            submit();
        } else if (move == 4 && pages < MOST_PAGES) {
            check(gk_tree_grow(&ctx, &s.tree, between(pages + 1, MOST_PAGES)) == GK_OK, "it grows");
            seen.growths++;
        } else if (move == 5) {
            const int64_t before = s.unfinished;
            cancel(&jobs[between(0, job_count - 1)].request);
            seen.cancels += s.unfinished < before;
        } else {
            turn(mean_length, keeps);
        }
        check_pages();
        check_queue();
    }
    check(gk_tree_room(&s.tree) == s.tree.cache.page_count, "every page can be had at the end");
    seen.preemptions += preemptions();
    gk_scheduler_destroy(&s);
}

int main(int argc, char **argv) {
    check(argc == 3, "it was given a first seed and an end");
    for (seed = strtoul(argv[1], NULL, 10); seed < strtoul(argv[2], NULL, 10); seed++) {
        state = seed * 0x9E3779B97F4A7C15U;
        run_random_engine();
    }
    printf("inserts %ld forks %ld hits %ld grafts %ld evictions %ld preemptions %ld cancels %ld growths %ld refusals "
           "%ld retries %ld snapshots %ld resumes %ld marks %ld recomputes %ld\n",
           seen.inserts, seen.forks, seen.hits, seen.grafts, seen.evictions, seen.preemptions, seen.cancels,
           seen.growths, seen.refusals, seen.retries, seen.snapshots, seen.resumes, seen.marks, seen.recomputes);
    return 0;
}
