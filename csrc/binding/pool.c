/* Types PagePool and Sequence: the cache manager for Python. The GIL is held throughout, so each
 * method is atomic. */
#include "pool.h"

typedef struct {
    PyObject ob_base;
    gk_cache cache;
} pool_object;

typedef struct {
    PyObject ob_base;
    pool_object *pool;
    gk_sequence *sequence; /* NULL once released */
} sequence_object;

static PyObject *module_of(PyObject *self) { return PyType_GetModule(Py_TYPE(self)); }

gk_sequence *gk_sequence_of(gk_call *call, PyObject *pool, PyObject *object, const char *name) {
    const gk_module_state *state = PyModule_GetState(call->module);
    const sequence_object *handle = (sequence_object *)object;
    if (!Py_IS_TYPE(object, (PyTypeObject *)state->sequence_type)) {
        gk_call_fail(call, PyExc_TypeError, "%s: expected a sequence of the cache, got %R", name, Py_TYPE(object));
    } else if ((PyObject *)handle->pool != pool) {
        gk_call_fail(call, PyExc_ValueError, "%s: the sequence belongs to another cache", name);
    } else if (!handle->sequence) {
        gk_call_fail(call, PyExc_ValueError, "%s: the sequence has been released", name);
    } else if (!call->failed) {
        return handle->sequence;
    }
    return NULL;
}

gk_cache *gk_cache_of(PyObject *pool) { return &((pool_object *)pool)->cache; }

void gk_check_can_grow(gk_call *call, const gk_sequence *sequence, const char *name) {
    if (sequence->references > 1) {
        gk_call_fail(call, PyExc_ValueError, "%s: a prompt can't grow while forks share it", name);
    }
}

static PyObject *pool_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    long long pages;
    if (!PyArg_ParseTuple(args, "L:PagePool", &pages)) return NULL;
    if (pages < 1 || pages > GK_MAX_PAGES) {
        return PyErr_Format(PyExc_ValueError, "tokens: a cache holds 1 to %d pages, not %lld", GK_MAX_PAGES, pages);
    }
    pool_object *self = (pool_object *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    gk_call call = gk_call_begin(PyType_GetModule(type));
    gk_call_check(&call, gk_cache_grow(&call.ctx, &self->cache, (int32_t)pages));
    return gk_call_end(&call, (PyObject *)self);
}

static void pool_dealloc(PyObject *self) {
    gk_cache_destroy(gk_cache_of(self));
    gk_free_object(self);
}

static PyObject *pool_free_pages(PyObject *self, void *Py_UNUSED(closure)) {
    return PyLong_FromLongLong(gk_cache_of(self)->free_pages.count);
}

static PyObject *pool_open(PyObject *self, PyObject *prompt) {
    const gk_module_state *state = PyModule_GetState(module_of(self));
    sequence_object *handle = (sequence_object *)PyType_GenericAlloc((PyTypeObject *)state->sequence_type, 0);
    if (!handle) return NULL;
    handle->pool = (pool_object *)Py_NewRef(self);
    gk_call call = gk_call_begin(module_of(self));
    gk_sequence *parent = prompt == Py_None ? NULL : gk_sequence_of(&call, self, prompt, "prompt");
    if (!call.failed) gk_call_check(&call, gk_sequence_open(&call.ctx, &handle->sequence, parent));
    return gk_call_end(&call, (PyObject *)handle);
}

static PyObject *pool_extend(PyObject *self, PyObject *args) {
    PyObject *object;
    int tokens;
    if (!PyArg_ParseTuple(args, "Oi:extend", &object, &tokens)) return NULL;
    if (tokens < 0) return PyErr_Format(PyExc_ValueError, "tokens must not be negative");
    gk_call call = gk_call_begin(module_of(self));
    gk_sequence *sequence = gk_sequence_of(&call, self, object, "sequence");
    if (sequence) {
        int64_t length = (int64_t)sequence->length + tokens;
        gk_check_can_grow(&call, sequence, "sequence");
        if (!call.failed) gk_call_check(&call, gk_sequence_reserve(&call.ctx, gk_cache_of(self), sequence, length));
        if (!call.failed) sequence->length = (int32_t)length;
    }
    return gk_call_end(&call, Py_NewRef(Py_None));
}

static int32_t whole_length(const gk_sequence *sequence) {
    int32_t length = 0;
    for (; sequence; sequence = sequence->parent) length += sequence->length;
    return length;
}

static PyObject *pool_slots(PyObject *self, PyObject *args) {
    PyObject *object;
    int start;
    if (!PyArg_ParseTuple(args, "Oi:slots", &object, &start)) return NULL;
    gk_call call = gk_call_begin(module_of(self));
    const gk_sequence *sequence = gk_sequence_of(&call, self, object, "sequence");
    if (!sequence) return gk_call_end(&call, NULL);
    const int32_t length = whole_length(sequence);
    start = (int)gk_min(gk_max(start, 0), length);
    PyObject *result = PyByteArray_FromStringAndSize(NULL, (Py_ssize_t)(length - start) * (Py_ssize_t)sizeof(int32_t));
    for (int32_t i = length - 1, above = length - sequence->length; result && i >= start; i--) {
        while (i < above) sequence = sequence->parent, above -= sequence->length;
        const int32_t slot = gk_slot(sequence, i - above);
        memcpy(PyByteArray_AsString(result) + (size_t)(i - start) * sizeof slot, &slot, sizeof slot);
    }
    return gk_call_end(&call, result);
}

static PyObject *pool_length(PyObject *self, PyObject *object) {
    gk_call call = gk_call_begin(module_of(self));
    const gk_sequence *sequence = gk_sequence_of(&call, self, object, "sequence");
    return gk_call_end(&call, sequence ? PyLong_FromLong(whole_length(sequence)) : NULL);
}

static void release(sequence_object *handle) {
    gk_sequence_release(&handle->pool->cache, handle->sequence);
    handle->sequence = NULL;
}

static PyObject *pool_release(PyObject *self, PyObject *object) {
    gk_call call = gk_call_begin(module_of(self));
    if (gk_sequence_of(&call, self, object, "sequence")) release((sequence_object *)object);
    return gk_call_end(&call, Py_NewRef(Py_None));
}

static void sequence_dealloc(PyObject *self) {
    release((sequence_object *)self);
    Py_DECREF(((sequence_object *)self)->pool);
    gk_free_object(self);
}

static PyGetSetDef pool_properties[] = {{.name = "free_pages", .get = pool_free_pages}, {0}};
static PyMethodDef pool_methods[] = {
    {"open", pool_open, METH_O, "open($self, prompt, /)\n--\n\nAn empty sequence that continues `prompt`, or None."},
    {"extend", pool_extend, METH_VARARGS, "extend($self, sequence, tokens, /)\n--\n\nTakes room for more tokens."},
    {"length", pool_length, METH_O, "length($self, sequence, /)\n--\n\nIts tokens, its ancestors' included."},
    {"slots", pool_slots, METH_VARARGS,
     "slots($self, sequence, start, /)\n--\n\nPage * 16 + offset of each token from `start` on, as int32."},
    {"release", pool_release, METH_O, "release($self, sequence, /)\n--\n\nGives its pages back."},
    {0},
};
static PyType_Slot pool_type_slots[] = {
    {Py_tp_doc, "PagePool(pages, /)\n--\n\nThe page accounts of one KV cache."},
    {Py_tp_new, pool_new},
    {Py_tp_dealloc, pool_dealloc},
    {Py_tp_getset, pool_properties},
    {Py_tp_methods, pool_methods},
    {0},
};
static PyType_Slot sequence_type_slots[] = {
    {Py_tp_doc, "A sequence in a KVCache. Dropping the last reference to it releases it."},
    {Py_tp_dealloc, sequence_dealloc},
    {0},
};

int gk_add_pool(PyObject *module) {
    static PyType_Spec pool = {"_grpokern.PagePool", sizeof(pool_object), 0, Py_TPFLAGS_DEFAULT, pool_type_slots};
    static PyType_Spec sequence = {"_grpokern.Sequence", sizeof(sequence_object), 0,
                                   Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, sequence_type_slots};
    gk_module_state *state = PyModule_GetState(module);
    state->pool_type = gk_add_type(module, &pool);
    state->sequence_type = state->pool_type ? gk_add_type(module, &sequence) : NULL;
    return state->sequence_type ? 0 : -1;
}
