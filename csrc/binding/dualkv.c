/* Types Segments and DualKVPlan. */
#include "binding.h"

#include <math.h>

typedef struct {
    PyObject ob_base;
    gk_segment *segments;
    int32_t count, tokens, window;
} segments_object;

static int32_t int_at(gk_call *call, PyObject *list, const char *name, Py_ssize_t index) {
    if (call->failed) return 0;
    PyObject *item = PySequence_GetItem(list, index);
    int overflow = 0;
    long long value = item && PyIndex_Check(item) ? PyLong_AsLongLongAndOverflow(item, &overflow) : 0;
    call->failed = PyErr_Occurred() != NULL;
    if (item && !PyIndex_Check(item))
        gk_call_fail(call, PyExc_TypeError, "%s[%zd] is %R, not an integer", name, index, item);
    if (overflow || value < INT32_MIN || value > INT32_MAX) {
        gk_call_fail(call, PyExc_ValueError, "%s[%zd] is %R, which is out of range", name, index, item);
    }
    Py_XDECREF(item);
    return (int32_t)value;
}

static PyObject *segments_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *lengths, *parents;
    int window = 0;
    if (!PyArg_ParseTuple(args, "OO|i:Segments", &lengths, &parents, &window)) return NULL;
    if (window < 0) return PyErr_Format(PyExc_ValueError, "window is %d: it can't be negative", window);
    Py_ssize_t count = PySequence_Size(lengths), parent_count = count < 0 ? -1 : PySequence_Size(parents);
    if (parent_count < 0) return NULL;
    if (count != parent_count || count > GK_MAX_TOKENS) {
        return PyErr_Format(PyExc_ValueError, "lengths has %zd entries and parents has %zd: they must match", count,
                            parent_count);
    }
    segments_object *self = (segments_object *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    gk_call call = gk_call_begin(PyType_GetModule(type));
    self->count = (int32_t)count;
    self->segments = calloc((size_t)count + 1, sizeof(gk_segment));
    if (!self->segments) gk_call_fail(&call, PyExc_MemoryError, "out of host memory");
    for (Py_ssize_t s = 0; self->segments && s < count; s++) {
        self->segments[s].length = int_at(&call, lengths, "lengths", s);
        self->segments[s].parent = int_at(&call, parents, "parents", s);
    }
    if (!call.failed) gk_call_check(&call, gk_segments_link(&call.ctx, self->segments, self->count, &self->tokens));
    if (!call.failed) self->window = gk_window_in_effect(self->segments, self->count, window);
    return gk_call_end(&call, (PyObject *)self);
}

static void segments_dealloc(PyObject *self) {
    free(((segments_object *)self)->segments);
    gk_free_object(self);
}

static PyObject *segments_tokens(PyObject *self, void *Py_UNUSED(closure)) {
    return PyLong_FromLong(((segments_object *)self)->tokens);
}

typedef struct {
    PyObject ob_base;
    gk_dualkv_plan plan;
    gk_dualkv_shape shape; /* without its segments */
    const gk_backend *backend;
    int device;
    bool portable;
    PyObject *storage; /* the capsules that keep `on_device` alive */
    const void *on_device;
} plan_object;

static PyObject *plan_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *module = PyType_GetModule(type), *q, *k, *queue;
    const gk_module_state *state = PyModule_GetState(module);
    const segments_object *layout;
    int backward, deterministic;
    if (!PyArg_ParseTuple(args, "O!OOppO:DualKVPlan", state->segments_type, &layout, &q, &k, &backward, &deterministic,
                          &queue)) {
        return NULL;
    }
    plan_object *self = (plan_object *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    gk_call call = gk_call_begin(module);
    gk_view queries = GK_VIEW(&call, q, "q", GK_COMPUTE | GK_STRIDED, GK_ANY, GK_ANY, GK_ANY);
    if (queries.shape[0] != layout->tokens) {
        gk_call_fail(&call, PyExc_ValueError, "q has %lld tokens, but the layout's lengths sum to %d",
                     (long long)queries.shape[0], layout->tokens);
    }
    gk_view keys = GK_VIEW(&call, k, "k", GK_COMPUTE | GK_STRIDED, layout->tokens, GK_ANY, queries.shape[2]);
    gk_dualkv_shape shape = {.segments = layout->segments,
                             .segment_count = layout->count,
                             .tokens = layout->tokens,
                             .q_heads = (int32_t)queries.shape[1],
                             .kv_heads = (int32_t)keys.shape[1],
                             .head_dim = (int32_t)queries.shape[2],
                             .backward = backward,
                             .deterministic = deterministic,
                             .window = layout->window};
    if (gk_call_open(&call, queue)) gk_check_heads(&call, shape.q_heads, shape.kv_heads, shape.head_dim);
    if (shape.tokens > 0) GK_RUN(&call, call.ctx.backend->dualkv_plan(&call.ctx, &self->plan, &shape));
    self->shape = shape;
    self->shape.segments = NULL;
    self->backend = call.ctx.backend, self->device = call.ctx.device, self->portable = call.ctx.portable;
    return gk_call_end(&call, (PyObject *)self);
}

static void plan_dealloc(PyObject *object) {
    plan_object *self = (plan_object *)object;
    free(self->plan.data);
    Py_XDECREF(self->storage);
    gk_free_object(object);
}

static gk_call plan_call(const plan_object *self) {
    gk_call call = gk_call_begin(PyType_GetModule(Py_TYPE((PyObject *)self)));
    call.ctx.backend = self->backend;
    call.ctx.device = self->device;
    call.device_from = "the plan";
    return call;
}

static PyObject *plan_upload(PyObject *object, PyObject *args) {
    plan_object *self = (plan_object *)object;
    PyObject *storage, *queue;
    if (!PyArg_ParseTuple(args, "OO:upload", &storage, &queue)) return NULL;
    gk_call call = plan_call(self);
    char *to = gk_bytes_of(&call, storage, "storage", self->plan.bytes);
    if (gk_call_open(&call, queue) && self->plan.bytes > 0) {
        GK_RUN(&call, self->backend->upload(&call.ctx, to, self->plan.data, self->plan.bytes));
    }
    if (self->storage) gk_call_fail(&call, PyExc_ValueError, "the plan has been uploaded already");
    if (!call.failed) self->storage = Py_NewRef(call.capsules), self->on_device = to;
    return gk_call_end(&call, Py_NewRef(Py_None));
}

gk_placed_plan gk_read_plan(gk_call *call, PyObject *plan, const gk_dualkv_shape *shape) {
    const gk_module_state *state = PyModule_GetState(call->module);
    const plan_object *self = (const plan_object *)plan;
    const bool fits = Py_IS_TYPE(plan, (PyTypeObject *)state->plan_type) && self->storage &&
                      self->backend == call->ctx.backend && self->device == call->ctx.device &&
                      self->shape.backward == shape->backward && self->shape.tokens == shape->tokens &&
                      self->shape.q_heads == shape->q_heads && self->shape.kv_heads == shape->kv_heads &&
                      self->shape.head_dim == shape->head_dim && self->portable == call->ctx.portable;
    if (fits) return (gk_placed_plan){self->on_device, self->plan.data, self->plan.scratch_bytes};
    gk_call_fail(call, PyExc_ValueError, "the plan is for another call");
    return (gk_placed_plan){0};
}

static gk_strided heads_of(gk_call *call, const gk_dualkv_shape *shape, PyObject *tensor, const char *name,
                           int32_t heads, int flags) {
    gk_view view = GK_VIEW(call, tensor, name, GK_COMPUTE | GK_STRIDED | flags, shape->tokens, heads, shape->head_dim);
    return (gk_strided){view.data, view.strides[0], view.strides[1]};
}

/* The arguments of both passes. */
typedef struct {
    PyObject *out, *lse, *q, *k, *v, *scratch, *queue;
    PyObject *dq, *dk, *dv, *d_out;
    float scale;
} pass_arguments;

static PyObject *run_pass(const plan_object *self, const pass_arguments *a, bool backward) {
    const gk_dualkv_shape *shape = &self->shape;
    gk_call call = plan_call(self);
    if (shape->backward != backward) gk_call_fail(&call, PyExc_ValueError, "the plan is for the other pass");
    if (!self->storage) gk_call_fail(&call, PyExc_ValueError, "the plan has not been uploaded");
    if (!isfinite(a->scale)) gk_call_fail(&call, PyExc_ValueError, "scale must be finite");
    gk_dualkv_params p = {.plan = self->on_device,
                          .host_plan = self->plan.data,
                          .tokens = shape->tokens,
                          .q_heads = shape->q_heads,
                          .kv_heads = shape->kv_heads,
                          .head_dim = shape->head_dim,
                          .scale = a->scale};
    int forward_writes = backward ? 0 : GK_WRITTEN;
    p.q = heads_of(&call, shape, a->q, "q", p.q_heads, 0);
    p.k = heads_of(&call, shape, a->k, "k", p.kv_heads, 0);
    p.v = heads_of(&call, shape, a->v, "v", p.kv_heads, 0);
    p.out = heads_of(&call, shape, a->out, "out", p.q_heads, forward_writes);
    p.lse = GK_VIEW(&call, a->lse, "lse", GK_FLOAT32 | forward_writes, p.q_heads, p.tokens).data;
    if (backward) {
        p.d_out = heads_of(&call, shape, a->d_out, "d_out", p.q_heads, 0);
        p.dq = heads_of(&call, shape, a->dq, "dq", p.q_heads, GK_WRITTEN);
        p.dk = heads_of(&call, shape, a->dk, "dk", p.kv_heads, GK_WRITTEN);
        p.dv = heads_of(&call, shape, a->dv, "dv", p.kv_heads, GK_WRITTEN);
    }
    p.scratch = gk_bytes_of(&call, a->scratch, "scratch", self->plan.scratch_bytes);
    p.dtype = call.dtype;
    if (gk_call_open(&call, a->queue) && p.tokens > 0) {
        call.ctx.portable = self->portable;
        gk_check_heads(&call, p.q_heads, p.kv_heads, p.head_dim);
        GK_RUN(&call, (backward ? self->backend->dualkv_backward : self->backend->dualkv_forward)(&call.ctx, &p));
    }
    return gk_call_end(&call, Py_NewRef(Py_None));
}

static PyObject *plan_forward(PyObject *self, PyObject *args) {
    pass_arguments a = {0};
    if (!PyArg_ParseTuple(args, "OOOOOOfO:forward", &a.out, &a.lse, &a.q, &a.k, &a.v, &a.scratch, &a.scale, &a.queue)) {
        return NULL;
    }
    return run_pass((plan_object *)self, &a, false);
}

static PyObject *plan_backward(PyObject *self, PyObject *args) {
    pass_arguments a = {0};
    if (!PyArg_ParseTuple(args, "OOOOOOOOOOfO:backward", &a.dq, &a.dk, &a.dv, &a.d_out, &a.out, &a.lse, &a.q, &a.k,
                          &a.v, &a.scratch, &a.scale, &a.queue)) {
        return NULL;
    }
    return run_pass((plan_object *)self, &a, true);
}

static PyObject *plan_bytes(PyObject *self, void *Py_UNUSED(closure)) {
    return PyLong_FromSize_t(((plan_object *)self)->plan.bytes);
}

static PyObject *plan_scratch_bytes(PyObject *self, void *Py_UNUSED(closure)) {
    return PyLong_FromSize_t(((plan_object *)self)->plan.scratch_bytes);
}

static PyGetSetDef segments_properties[] = {{.name = "tokens", .get = segments_tokens}, {0}};
static PyType_Slot segments_slots[] = {
    {Py_tp_doc, "Segments(lengths, parents, window=0, /)\n--\n\nA checked DualKV layout."},
    {Py_tp_new, segments_new},
    {Py_tp_dealloc, segments_dealloc},
    {Py_tp_getset, segments_properties},
    {0},
};

static PyGetSetDef plan_properties[] = {
    {.name = "bytes", .get = plan_bytes}, {.name = "scratch_bytes", .get = plan_scratch_bytes}, {0}};
static PyMethodDef plan_methods[] = {
    {"upload", plan_upload, METH_VARARGS, "upload($self, storage, queue, /)\n--\n\nCopies the plan to its device."},
    {"forward", plan_forward, METH_VARARGS, "forward($self, out, lse, q, k, v, scratch, scale, queue, /)\n--\n\n"},
    {"backward", plan_backward, METH_VARARGS,
     "backward($self, dq, dk, dv, d_out, out, lse, q, k, v, scratch, scale, queue, /)\n--\n\n"},
    {0},
};
static PyType_Slot plan_slots[] = {
    {Py_tp_doc, "DualKVPlan(segments, q, k, backward, deterministic, queue, /)\n--\n\nOne pass over one layout."},
    {Py_tp_new, plan_new},
    {Py_tp_dealloc, plan_dealloc},
    {Py_tp_getset, plan_properties},
    {Py_tp_methods, plan_methods},
    {0},
};

int gk_add_dualkv(PyObject *module) {
    static PyType_Spec segments = {"_grpokern.Segments", sizeof(segments_object), 0, Py_TPFLAGS_DEFAULT,
                                   segments_slots};
    static PyType_Spec plan = {"_grpokern.DualKVPlan", sizeof(plan_object), 0, Py_TPFLAGS_DEFAULT, plan_slots};
    gk_module_state *state = PyModule_GetState(module);
    state->segments_type = gk_add_type(module, &segments);
    state->plan_type = state->segments_type ? gk_add_type(module, &plan) : NULL;
    return state->plan_type ? 0 : -1;
}
