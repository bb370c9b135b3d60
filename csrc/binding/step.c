/* Type DecodeStep: one new position in each of a batch of sequences, and fused attention for it. */
#include "pool.h"

#include "engine/batch.h"

#include <math.h>

typedef struct {
    PyObject ob_base;
    PyObject *pool, *sequences;
    PyObject *storage; /* the capsules that keep the memory in `params` alive */
    gk_decode_attention_params params;
    const gk_backend *backend;
    int device;
} step_object;

static gk_view arena_of(gk_call *call, PyObject *pool, PyObject *arena) {
    return GK_VIEW(call, arena, "the cache", GK_COMPUTE | GK_WRITTEN, GK_ANY, gk_cache_of(pool)->page_count, GK_ANY, 2,
                   GK_PAGE, GK_ANY);
}

/* Takes a position in every sequence, or in none, and plans the batch. Runs no Python code, so no other
 * thread can come between. */
static void advance(gk_call *call, step_object *self, gk_batch *batch, gk_sequence **sequences, int32_t count) {
    gk_cache *cache = gk_cache_of(self->pool);
    int64_t missing = 0;
    for (int32_t i = 0; i < count; i++) {
        sequences[i] = gk_sequence_of(call, self->pool, PyTuple_GetItem(self->sequences, i), "sequences");
        if (!sequences[i]) return;
        gk_check_can_grow(call, sequences[i], "sequences");
        missing += gk_pages_missing(sequences[i], sequences[i]->length + 1);
    }
    if (missing > cache->free_pages.count) {
        gk_call_fail(call, PyExc_MemoryError, "the KV cache is full: this step needs %lld more pages and %lld are free",
                     (long long)missing, (long long)cache->free_pages.count);
    }
    for (int32_t i = 0; !call->failed && i < count; i++) {
        gk_call_check(call, gk_sequence_reserve(&call->ctx, cache, sequences[i], sequences[i]->length + 1));
    }
    const gk_heads *heads = &self->params.heads;
    if (!call->failed)
        gk_call_check(
            call, gk_batch_plan(&call->ctx, batch, sequences, count, heads->q_heads, heads->kv_heads, heads->head_dim));
    for (int32_t i = 0; !call->failed && i < count; i++) sequences[i]->length++;
}

static gk_status upload(gk_context *ctx, const gk_decode_attention_params *p, const gk_batch *batch) {
    GK_TRY(ctx->backend->upload(ctx, (void *)p->rows, batch->rows.at, GK_BYTES(batch->rows)));
    GK_TRY(ctx->backend->upload(ctx, (void *)p->items, batch->items.at, GK_BYTES(batch->items)));
    GK_TRY(ctx->backend->upload(ctx, (void *)p->pages, batch->pages.at, GK_BYTES(batch->pages)));
    return ctx->backend->zero(ctx, p->tickets, (size_t)p->row_count * (size_t)p->heads.kv_heads * sizeof *p->tickets);
}

static void store(gk_call *call, step_object *self, const gk_batch *batch, PyObject *allocate) {
    gk_decode_attention_params *p = &self->params;
    size_t bytes = 0, rows = gk_carve(&bytes, GK_BYTES(batch->rows)), items = gk_carve(&bytes, GK_BYTES(batch->items));
    size_t pages = gk_carve(&bytes, GK_BYTES(batch->pages));
    size_t tickets = gk_carve(&bytes, (size_t)batch->rows.count * (size_t)p->heads.kv_heads * sizeof *p->tickets);
    size_t partials = gk_carve(&bytes, gk_partial_bytes(batch, p->heads.q_heads, p->heads.head_dim));
    PyObject *storage = PyObject_CallFunction(allocate, "n", (Py_ssize_t)bytes);
    call->failed = !storage;
    char *base = gk_bytes_of(call, storage, "storage", bytes);
    Py_XDECREF(storage);
    if (call->failed) return;
    p->rows = (gk_row *)(base + rows), p->row_count = (int32_t)batch->rows.count;
    p->items = (gk_attention_item *)(base + items), p->item_count = (int32_t)batch->items.count;
    p->busy_items = p->item_count, p->narrow = batch->narrow;
    p->pages = (int32_t *)(base + pages);
    p->tickets = (uint32_t *)(base + tickets);
    p->partials = (float *)(base + partials);
    self->storage = Py_NewRef(call->capsules);
    GK_RUN(call, upload(&call->ctx, p, batch));
}

static PyObject *step_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *module = PyType_GetModule(type), *pool, *sequences, *arena, *allocate, *queue;
    const gk_module_state *state = PyModule_GetState(module);
    int q_heads;
    if (!PyArg_ParseTuple(args, "O!O!OiOO:DecodeStep", state->pool_type, &pool, &PyTuple_Type, &sequences, &arena,
                          &q_heads, &allocate, &queue)) {
        return NULL;
    }
    step_object *self = (step_object *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->pool = Py_NewRef(pool), self->sequences = Py_NewRef(sequences);
    gk_call call = gk_call_begin(module);
    Py_ssize_t count = PyTuple_Size(sequences);
    PyObject *distinct = call.failed ? NULL : PySet_New(sequences);
    call.failed = !distinct;
    if (count == 0 || (distinct && PySet_Size(distinct) != count)) {
        gk_call_fail(&call, PyExc_ValueError, "sequences: a step takes one or more, each of them once");
    }
    Py_XDECREF(distinct);

    gk_view view = arena_of(&call, pool, arena);
    self->params.heads =
        (gk_heads){.q_heads = q_heads, .kv_heads = (int32_t)view.shape[2], .head_dim = (int32_t)view.shape[5]};
    if (gk_call_open(&call, queue)) gk_check_heads(&call, q_heads, view.shape[2], view.shape[5]);
    self->backend = call.ctx.backend, self->device = call.ctx.device;
    gk_batch batch = {0};
    gk_sequence **list = calloc((size_t)count + 1, sizeof(gk_sequence *));
    if (!list) gk_call_fail(&call, PyExc_MemoryError, "out of host memory");
    if (list && !call.failed) advance(&call, self, &batch, list, (int32_t)count);
    if (!call.failed) store(&call, self, &batch, allocate);
    gk_batch_destroy(&batch);
    free(list);
    return gk_call_end(&call, (PyObject *)self);
}

static void step_dealloc(PyObject *object) {
    step_object *self = (step_object *)object;
    Py_XDECREF(self->storage);
    Py_XDECREF(self->sequences);
    Py_XDECREF(self->pool);
    gk_free_object(object);
}

static void *heads_of(gk_call *call, const gk_decode_attention_params *p, PyObject *tensor, const char *name,
                      int32_t heads, int64_t *stride) {
    gk_view view = GK_VIEW(call, tensor, name, GK_COMPUTE | GK_STRIDED, p->row_count, heads, p->heads.head_dim);
    if (view.strides[1] != p->heads.head_dim) {
        gk_call_fail(call, PyExc_ValueError, "%s has a head stride of %lld: a row's heads must be contiguous", name,
                     (long long)view.strides[1]);
    }
    *stride = view.strides[0];
    return view.data;
}

static PyObject *step_attend(PyObject *object, PyObject *args) {
    const step_object *self = (step_object *)object;
    gk_decode_attention_params p = self->params;
    gk_heads *h = &p.heads;
    PyObject *out, *q, *k, *v, *arena, *q_gain, *k_gain, *inv_freq, *queue;
    Py_ssize_t layer;
    if (!PyArg_ParseTuple(args, "OOOOOnOOOfffO|i:attend", &out, &q, &k, &v, &arena, &layer, &q_gain, &k_gain, &inv_freq,
                          &h->eps, &h->rope_scale, &p.scale, &queue, &p.window)) {
        return NULL;
    }
    gk_call call = gk_call_begin(PyType_GetModule(Py_TYPE(object)));
    call.ctx.backend = self->backend, call.ctx.device = self->device, call.device_from = "the cache";
    gk_view view = GK_VIEW(&call, arena, "the cache", GK_COMPUTE | GK_WRITTEN, GK_ANY,
                           gk_cache_of(self->pool)->page_count, h->kv_heads, 2, GK_PAGE, h->head_dim);
    h->dtype = call.dtype;
    if (layer < 0 || layer >= view.shape[0]) {
        gk_call_fail(&call, PyExc_ValueError, "layer is %zd, and the cache has %lld layers", layer,
                     (long long)view.shape[0]);
    }
    if (!isfinite(p.scale)) gk_call_fail(&call, PyExc_ValueError, "scale must be finite");
    if (!isfinite(h->rope_scale)) gk_call_fail(&call, PyExc_ValueError, "rope_scale must be finite");
    if (p.window < 0) gk_call_fail(&call, PyExc_ValueError, "window can't be negative");
    if (!(h->eps >= 0)) gk_call_fail(&call, PyExc_ValueError, "eps must be 0 or more");
    h->q = heads_of(&call, &p, q, "q", h->q_heads, &h->q_stride);
    h->k = heads_of(&call, &p, k, "k", h->kv_heads, &h->k_stride);
    h->v = heads_of(&call, &p, v, "v", h->kv_heads, &h->v_stride);
    p.out = GK_VIEW(&call, out, "out", GK_COMPUTE | GK_WRITTEN, p.row_count, h->q_heads, h->head_dim).data;
    h->q_gain = GK_GAIN(&call, q_gain, "q_norm", GK_OPTIONAL, h->head_dim);
    h->k_gain = GK_GAIN(&call, k_gain, "k_norm", GK_OPTIONAL, h->head_dim);
    h->q_step = h->head_dim;
    gk_read_rotation(&call, h, inv_freq, "inv_freq");
    for (int32_t i = 0; !call.failed && i < p.row_count; i++) {
        (void)gk_sequence_of(&call, self->pool, PyTuple_GetItem(self->sequences, i), "step");
    }
    if (gk_call_open(&call, queue)) {
        h->cache = (char *)view.data + (size_t)(layer * view.strides[0]) * gk_dtype_size(h->dtype);
        gk_check_heads(&call, h->q_heads, h->kv_heads, h->head_dim);
        GK_RUN(&call, self->backend->decode_attention(&call.ctx, &p));
    }
    return gk_call_end(&call, Py_NewRef(Py_None));
}

static PyMethodDef methods[] = {
    {"attend", step_attend, METH_VARARGS,
     "attend($self, out, q, k, v, arena, layer, q_gain, k_gain, inv_freq, eps, rope_scale, scale, queue, window=0, "
     "/)\n--\n\n"
     "Fused decode attention in one layer."},
    {0},
};
static PyType_Slot slots[] = {
    {Py_tp_doc, "DecodeStep(pool, sequences, arena, q_heads, allocate, queue, /)\n--\n\n"
                "Takes one more position in each sequence."},
    {Py_tp_new, step_new},
    {Py_tp_dealloc, step_dealloc},
    {Py_tp_methods, methods},
    {0},
};

int gk_add_step(PyObject *module) {
    static PyType_Spec spec = {"_grpokern.DecodeStep", sizeof(step_object), 0, Py_TPFLAGS_DEFAULT, slots};
    PyObject *type = gk_add_type(module, &spec);
    Py_XDECREF(type);
    return type ? 0 : -1;
}
