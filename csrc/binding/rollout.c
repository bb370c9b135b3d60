/* Function rollout: one whole generation, without the GIL but for allocation and progress. */
#include "weights.h"

#include "engine/rollout.h"

#include <float.h>
#include <time.h>

static const double LOOK_SECONDS = 0.05; /* between checks for Ctrl-C: taking the GIL can cost 5 ms */

typedef struct {
    gk_call *call;
    PyObject *allocate, *progress, *observer;
    const gk_rollout_stats *stats;
    double next_look;
    bool raised;
} hooks;

static double now(void) {
    struct timespec time;
    (void)clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static bool interrupted(void *user) {
    hooks *h = user;
    if (h->raised || now() < h->next_look) return h->raised;
    PyGILState_STATE gil = PyGILState_Ensure();
    h->raised = PyErr_CheckSignals() < 0;
    if (!h->raised && h->progress != Py_None) {
        PyObject *result = PyObject_CallFunction(h->progress, "L", (long long)h->stats->tokens + h->stats->unused);
        h->raised = !result;
        Py_XDECREF(result);
    }
    PyGILState_Release(gil);
    h->next_look = now() + LOOK_SECONDS;
    return h->raised;
}

static void observe(void *user, const gk_event *event) {
    hooks *h = user;
    if (h->raised) return;
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *result = PyObject_CallFunction(h->observer, "zziiL", event->op, event->kernel, event->registers,
                                             event->local_bytes, (long long)event->prompt_keys);
    h->raised = !result;
    Py_XDECREF(result);
    PyGILState_Release(gil);
}

/* The Python allocator returns None when it is out of memory. */
static gk_status allocate(void *user, gk_buffer *buffer, size_t bytes) {
    hooks *h = user;
    PyGILState_STATE gil = PyGILState_Ensure();
    gk_status status = GK_NO_MEMORY;
    PyObject *tensor = PyObject_CallFunction(h->allocate, "K", (unsigned long long)bytes);
    if (tensor && tensor != Py_None) {
        gk_call inner = gk_call_begin(h->call->module);
        inner.ctx = h->call->ctx, inner.device_from = "the model";
        char *data = gk_bytes_of(&inner, tensor, "allocated memory", bytes);
        PyObject *owner = gk_call_end(&inner, Py_XNewRef(inner.capsules));
        if (owner) *buffer = (gk_buffer){data, owner, bytes}, status = GK_OK;
    }
    Py_XDECREF(tensor);
    h->raised = PyErr_Occurred() != NULL;
    PyGILState_Release(gil);
    return h->raised ? GK_INTERRUPTED : status;
}

static void release(void *Py_UNUSED(user), gk_buffer *buffer) {
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback); /* a tensor's deleter may run Python code */
    Py_DECREF((PyObject *)buffer->owner);
    PyErr_Restore(type, value, traceback);
    PyGILState_Release(gil);
}

/* `pair` is (items, ends): lists laid end to end. Each must have at least `shortest` items. */
static gk_strings lists_of(gk_call *call, PyObject *pair, const char *name, int element, int32_t shortest) {
    PyObject *items, *ends;
    if (call->failed || !PyArg_ParseTuple(pair, "OO", &items, &ends)) {
        call->failed = true;
        return (gk_strings){0};
    }
    gk_view flat = GK_VIEW(call, items, name, element | GK_ON_HOST, GK_ANY);
    gk_view view = GK_VIEW(call, ends, name, GK_INT32 | GK_ON_HOST, GK_ANY);
    gk_strings lists = {flat.data, view.data, (int32_t)view.shape[0]};
    for (int64_t i = 0, begin = 0; i < lists.count; begin = lists.ends[i++]) {
        if (lists.ends[i] - begin < shortest || lists.ends[i] > flat.shape[0]) {
            gk_call_fail(call, PyExc_ValueError, "%s: entry %lld is empty or out of bounds", name, (long long)i);
        }
    }
    return lists;
}

/* Python has explained these ranges to the user; here they only keep the engine safe. */
static bool in_range(const gk_sampling *s) {
    return (s->temperature == 0 || (s->temperature >= FLT_MIN && s->temperature <= FLT_MAX)) && s->top_k >= 0 &&
           s->top_p > 0 && s->top_p <= 1 && s->min_p >= 0 && s->min_p <= 1 && s->repetition_penalty > 0 &&
           s->max_new_tokens >= 1 && s->max_new_tokens <= GK_MAX_PAGES && s->min_new_tokens >= 0;
}

/* One gk_prompt for each list in `ids`, whose first paddings[i] tokens are padding, and counts[i] samples of it. */
static gk_prompt *make_samples(gk_call *call, gk_request *request, gk_strings ids, const int32_t *paddings,
                               const int32_t *counts) {
    int64_t total = 0;
    for (int32_t i = 0; !call->failed && i < ids.count; i++) {
        total += counts[i];
        if (paddings[i] < 0 || paddings[i] >= ids.ends[i] - (i > 0 ? ids.ends[i - 1] : 0))
            gk_call_fail(call, PyExc_ValueError, "paddings: entry %d is out of range", i);
        if (counts[i] < 1 || total > INT32_MAX)
            gk_call_fail(call, PyExc_ValueError, "counts: entry %d is out of range", i);
    }
    if (total == 0) gk_call_fail(call, PyExc_ValueError, "prompts: there are none");
    if (call->failed || total == 0) return NULL;
    gk_prompt *prompts = calloc((size_t)ids.count, sizeof *prompts);
    request->samples = calloc((size_t)total, sizeof *request->samples);
    if (!prompts || !request->samples) {
        gk_call_fail(call, PyExc_MemoryError, "out of host memory");
        return prompts;
    }
    for (int32_t i = 0, begin = 0; i < ids.count; begin = ids.ends[i++]) {
        begin += paddings[i];
        prompts[i] = (gk_prompt){
            .tokens = (const int32_t *)ids.bytes + begin, .length = ids.ends[i] - begin, .padding = paddings[i]};
        for (int32_t n = 0; n < counts[i]; n++) request->samples[request->sample_count++].prompt = &prompts[i];
    }
    return prompts;
}

static PyObject *results(const gk_request *request, const gk_rollout_stats *stats) {
    PyObject *rows = PyList_New(request->sample_count);
    for (int32_t i = 0; rows && i < request->sample_count; i++) {
        const gk_sample *sample = &request->samples[i];
        PyObject *row = Py_BuildValue("(y#O)", sample->draws.at, (Py_ssize_t)GK_BYTES(sample->draws),
                                      sample->state == GK_ROW_FULL ? Py_True : Py_False);
        if (!row || PyList_SetItem(rows, i, row) < 0) Py_CLEAR(rows);
    }
    if (!rows) return NULL;
    return Py_BuildValue("(N{sLsLsLsLsL}L)", rows, "tokens", (long long)stats->tokens, "prefill_tokens",
                         (long long)stats->prefill_tokens, "steps", (long long)stats->steps, "preemptions",
                         (long long)stats->preemptions, "kv_cache_bytes", (long long)stats->cache_bytes,
                         (long long)stats->step_ns);
}

static PyObject *rollout(PyObject *module, PyObject *args) {
    PyObject *weights, *tuned, *prompt_lists, *paddings, *counts, *eos, *stops, *spellings, *queue;
    gk_request request = {0};
    gk_sampling *s = &request.sampling;
    gk_rollout_stats stats = {0};
    hooks h = {.stats = &stats, .next_look = now() + LOOK_SECONDS};
    unsigned long long seed;
    Py_ssize_t cache_bytes;
    int cache_fixed;
    if (!PyArg_ParseTuple(args, "OOOOO(Kfifffii)iOOOnpOOOO:rollout", &weights, &tuned, &prompt_lists, &paddings,
                          &counts, &seed, &s->temperature, &s->top_k, &s->top_p, &s->min_p, &s->repetition_penalty,
                          &s->min_new_tokens, &s->max_new_tokens, &request.first_row, &eos, &stops, &spellings,
                          &cache_bytes, &cache_fixed, &h.allocate, &h.progress, &h.observer, &queue)) {
        return NULL;
    }
    if (!in_range(s) || cache_bytes < 0) return PyErr_Format(PyExc_ValueError, "sampling: a value is out of range");
    s->seed = seed;
    request.cache_bytes = (size_t)cache_bytes, request.cache_fixed = cache_fixed;

    gk_call call = gk_call_begin(module);
    gk_model model = {0};
    gk_read_model(&call, weights, &model);
    gk_view table = GK_VIEW(&call, tuned, "tuned", GK_INT32 | GK_ON_HOST, GK_ANY, sizeof(gk_tuned) / sizeof(int32_t));
    model.tuned = table.data, model.tuned_count = (int32_t)table.shape[0];
    gk_strings ids = lists_of(&call, prompt_lists, "prompts", GK_INT32, 1);
    const int32_t *padded = GK_VIEW(&call, paddings, "paddings", GK_INT32 | GK_ON_HOST, ids.count).data;
    const int32_t *sample_counts = GK_VIEW(&call, counts, "counts", GK_INT32 | GK_ON_HOST, ids.count).data;
    gk_view eos_view = GK_VIEW(&call, eos, "eos_token_id", GK_INT32 | GK_ON_HOST, GK_ANY);
    request.eos = eos_view.data, request.eos_count = (int32_t)eos_view.shape[0];
    request.stops = lists_of(&call, stops, "stop", GK_UINT8, 1);
    request.spellings = lists_of(&call, spellings, "spellings", GK_UINT8, 0);
    gk_prompt *prompts = make_samples(&call, &request, ids, padded, sample_counts);
    if (s->top_k >= model.vocab) s->top_k = 0;

    h.call = &call;
    call.ctx.interrupted = interrupted, call.ctx.user = &h;
    if (h.observer != Py_None) call.ctx.observe = observe;
    if (gk_call_open(&call, queue)) gk_check_heads(&call, model.q_heads, model.kv_heads, model.head_dim);
    GK_RUN(&call, gk_rollout(&call.ctx, &model, &request, (gk_allocator){allocate, release, &h}, &stats));
    PyObject *result = call.failed ? NULL : results(&request, &stats);

    for (int32_t i = 0; i < request.sample_count; i++) free(request.samples[i].draws.at);
    free(request.samples);
    free(prompts);
    free((void *)model.layers);
    return gk_call_end(&call, result);
}

static PyMethodDef functions[] = {
    {"rollout", rollout, METH_VARARGS,
     "rollout(weights, tuned, prompts, paddings, counts, sampling, first_row, eos, stops, spellings, cache_bytes, "
     "cache_fixed, allocate, "
     "progress, observer, queue, /)\n--\n\nGenerates counts[i] samples of each prompt."},
    {0},
};

int gk_add_rollout(PyObject *module) {
    bool failed = PyModule_AddIntConstant(module, "HEAD_ROWS", GK_HEAD_ROWS) < 0 ||
                  PyModule_AddIntConstant(module, "SUM_TILE", GK_SUM_TILE) < 0;
    return failed ? -1 : PyModule_AddFunctions(module, functions);
}
