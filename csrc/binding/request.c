#include "request.h"

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#include <numpy/ndarrayobject.h>

#include <float.h>
#include <math.h>
#include <string.h>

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
static void require(gk_call *call, bool holds, const char *name) {
    if (!holds) gk_call_fail(call, PyExc_ValueError, "%s: a value is out of range", name);
}

static void *column_of(gk_call *call, PyObject *tensor, const char *name, int element, int64_t length) {
    return GK_VIEW(call, tensor, name, element | GK_ON_HOST, length).data;
}

static void *zeroed(gk_call *call, int64_t count, size_t size) {
    require(call, count > 0, "prompts");
    void *items = call->failed ? NULL : calloc((size_t)gk_max(count, 1), size);
    if (!items) gk_call_fail(call, PyExc_MemoryError, "out of host memory");
    return items;
}

/* The first paddings[i] tokens of list i are padding. */
static void read_prompts(gk_call *call, PyObject *lists, PyObject *paddings, gk_request *request) {
    const gk_strings ids = lists_of(call, lists, "prompts", GK_INT32, 1);
    const int32_t *padded = column_of(call, paddings, "paddings", GK_INT32, ids.count);
    request->prompts = zeroed(call, ids.count, sizeof(gk_prompt));
    for (int32_t i = 0, begin = 0; request->prompts && i < ids.count; begin = ids.ends[i++]) {
        require(call, padded[i] >= 0 && padded[i] < ids.ends[i] - begin, "paddings");
        if (call->failed) return;
        begin += padded[i];
        request->prompts[request->prompt_count++] = (gk_prompt){
            .tokens = (const int32_t *)ids.bytes + begin, .length = ids.ends[i] - begin, .padding = padded[i]};
    }
}

static void read_samples(gk_call *call, PyObject *columns, gk_request *request) {
    PyObject *given[5];
    if (!GK_UNPACK(call, columns, "(OOOOO)", given, given + 1, given + 2, given + 3, given + 4)) return;
    const gk_view prompts = GK_VIEW(call, given[0], "rows", GK_INT32 | GK_ON_HOST, GK_ANY);
    const int64_t count = prompts.shape[0], *seeds = column_of(call, given[1], "seed", GK_INT64, count);
    const int32_t *ids = column_of(call, given[2], "ids", GK_INT32, count);
    const float *temperatures = column_of(call, given[3], "temperature", GK_FLOAT32, count);
    const int32_t *lengths = column_of(call, given[4], "max_new_tokens", GK_INT32, count);
    request->samples = zeroed(call, count, sizeof(gk_sample));
    for (int64_t i = 0; request->samples && i < count; i++) {
        const int32_t prompt = ((const int32_t *)prompts.data)[i];
        const float temperature = temperatures[i];
        require(call, prompt >= 0 && prompt < request->prompt_count, "rows");
        require(call, temperature == 0 || (temperature >= FLT_MIN && temperature <= FLT_MAX), "temperature");
        require(call, lengths[i] >= 1 && lengths[i] <= GK_MAX_PAGES, "max_new_tokens");
        if (call->failed) return;
        request->samples[request->sample_count++] = (gk_sample){.request = request,
                                                                .prompt = &request->prompts[prompt],
                                                                .seed = (uint64_t)seeds[i],
                                                                .id = ids[i],
                                                                .temperature = temperature,
                                                                .max_new_tokens = lengths[i]};
    }
}

static void read_bias(gk_call *call, PyObject *pair, gk_request *request) {
    PyObject *tokens, *values;
    if (!GK_UNPACK(call, pair, "(OO)", &tokens, &values)) return;
    const gk_view view = GK_VIEW(call, tokens, "logit_bias", GK_INT32 | GK_ON_HOST, GK_ANY);
    request->biased = view.data, request->bias_count = (int32_t)view.shape[0];
    request->biases = column_of(call, values, "logit_bias", GK_FLOAT32, request->bias_count);
    for (int32_t i = 0; !call->failed && i < request->bias_count; i++)
        require(call, request->biases[i] < INFINITY, "logit_bias");
}

void gk_read_request(gk_call *call, PyObject *tuple, gk_request *request) {
    PyObject *prompts, *paddings, *samples, *eos, *bias, *stops, *spellings;
    gk_sampling *s = &request->sampling;
    if (!GK_UNPACK(call, tuple, "(OOO(ifffi)OOOO)", &prompts, &paddings, &samples, &s->top_k, &s->top_p, &s->min_p,
                   &s->repetition_penalty, &s->min_new_tokens, &eos, &bias, &stops, &spellings)) {
        return;
    }
    require(call,
            s->top_k >= 0 && s->top_p > 0 && s->top_p <= 1 && s->min_p >= 0 && s->min_p <= 1 &&
                s->repetition_penalty > 0 && s->min_new_tokens >= 0,
            "sampling");
    read_prompts(call, prompts, paddings, request);
    read_samples(call, samples, request);
    const gk_view eos_view = GK_VIEW(call, eos, "eos_token_id", GK_INT32 | GK_ON_HOST, GK_ANY);
    request->eos = eos_view.data, s->eos_count = (int32_t)eos_view.shape[0];
    read_bias(call, bias, request);
    request->stops = lists_of(call, stops, "stop", GK_UINT8, 1);
    request->spellings = lists_of(call, spellings, "spellings", GK_UINT8, 0);
}

PyObject *gk_packed_ids(PyObject *Py_UNUSED(module), PyObject *ids) {
    if (!PyList_CheckExact(ids)) Py_RETURN_NONE;
    if (PyArray_ImportNumPyAPI() < 0) return NULL;
    npy_intp count = PyList_Size(ids);
    PyObject *array = PyArray_EMPTY(1, &count, NPY_INT32, 0);
    for (npy_intp i = 0; array && i < count; i++) {
        PyObject *item = i < PyList_Size(ids) ? PyList_GetItem(ids, i) : Py_None;
        int overflow = 0;
        const long id = PyLong_CheckExact(item) ? PyLong_AsLongAndOverflow(item, &overflow) : -1;
        if (id < 0 || id > INT32_MAX) {
            Py_DECREF(array);
            Py_RETURN_NONE;
        }
        ((int32_t *)PyArray_DATA((PyArrayObject *)array))[i] = (int32_t)id;
    }
    return array;
}

static void *row_at(PyObject *array, int32_t row) { return PyArray_GETPTR1((PyArrayObject *)array, row); }

/* For each row, [its tokens but the last, layers, top_k]. Or None. */
static PyObject *choices_of(const gk_request *request) {
    if (request->sparse_layers == 0) Py_RETURN_NONE;
    PyObject *rows = PyList_New(request->sample_count);
    for (int32_t i = 0; rows && i < request->sample_count; i++) {
        const gk_sample *sample = &request->samples[i];
        npy_intp shape[3] = {sample->prompt->length - 1 + sample->draws.count, request->sparse_layers, request->top_k};
        PyObject *array = PyArray_EMPTY(3, shape, NPY_INT16, 0);
        for (int32_t at = 0; array && at < shape[0]; at++)
            memcpy(row_at(array, at), gk_sample_choices(sample, at), (size_t)(shape[1] * shape[2]) * sizeof(int16_t));
        if (!array || PyList_SetItem(rows, i, array) < 0) Py_CLEAR(rows);
    }
    return rows;
}

PyObject *gk_results_of(const gk_request *request) {
    if (PyArray_ImportNumPyAPI() < 0) return NULL; /* not with the module, whose other functions need no NumPy */
    npy_intp shape[2] = {request->sample_count, 0};
    for (int32_t i = 0; i < request->sample_count; i++) shape[1] = gk_max(shape[1], request->samples[i].draws.count);
    PyObject *tokens = PyArray_ZEROS(2, shape, NPY_INT32, 0);
    PyObject *logprobs = tokens ? PyArray_ZEROS(2, shape, NPY_FLOAT32, 0) : NULL;
    PyObject *lengths = logprobs ? PyArray_ZEROS(1, shape, NPY_INT32, 0) : NULL;
    PyObject *truncated = lengths ? PyArray_ZEROS(1, shape, NPY_BOOL, 0) : NULL;
    for (int32_t i = 0; truncated && i < request->sample_count; i++) {
        const gk_sample *sample = &request->samples[i];
        int32_t *row_tokens = row_at(tokens, i);
        float *row_logprobs = row_at(logprobs, i);
        for (int64_t j = 0; j < sample->draws.count; j++)
            row_tokens[j] = sample->draws.at[j].token, row_logprobs[j] = sample->draws.at[j].logprob;
        *(int32_t *)row_at(lengths, i) = (int32_t)sample->draws.count;
        *(npy_bool *)row_at(truncated, i) = sample->state == GK_ROW_FULL;
    }
    const gk_rollout_stats *s = &request->stats;
    /* This takes the arrays, even if one is missing. */
    return Py_BuildValue("(NNNN{sLsLsLsLsLsL}LN)", tokens, logprobs, lengths, truncated, "tokens", (long long)s->tokens,
                         "prefill_tokens", (long long)s->prefill_tokens, "cached_tokens", (long long)s->cached_tokens,
                         "steps", (long long)s->steps, "preemptions", (long long)s->preemptions, "kv_cache_bytes",
                         (long long)s->cache_bytes, (long long)s->step_ns, truncated ? choices_of(request) : NULL);
}
