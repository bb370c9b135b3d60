/* Module `_grpokern`: its set-up, and what it can say about its back ends. */
#include "request.h"

PyObject *gk_add_type(PyObject *module, PyType_Spec *spec) {
    PyObject *type = PyType_FromModuleAndSpec(module, spec, NULL);
    if (type && PyModule_AddType(module, (PyTypeObject *)type) < 0) Py_CLEAR(type);
    return type;
}

void gk_free_object(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    PyObject_Free(self);
    Py_DECREF(type);
}

static const gk_backend *backend_at(int index) {
#ifdef GK_WITH_CUDA
    if (index == 1) return gk_cuda_backend();
#endif
    return index == 0 ? gk_cpu_backend() : NULL;
}

static PyObject *backends(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    const gk_backend *gpu = backend_at(1);
    return gpu ? Py_BuildValue("(ss)", backend_at(0)->name, gpu->name) : Py_BuildValue("(s)", backend_at(0)->name);
}

static PyObject *describe(PyObject *module, PyObject *args) {
    const char *name;
    int device;
    PyObject *queue;
    if (!PyArg_ParseTuple(args, "siO:describe", &name, &device, &queue)) return NULL;
    gk_call call = gk_call_begin(module);
    char text[256] = "";
    for (int i = 0; backend_at(i); i++) {
        if (strcmp(backend_at(i)->name, name) == 0) call.ctx.backend = backend_at(i);
    }
    call.ctx.device = device;
    if (!call.ctx.backend) {
        gk_call_fail(&call, PyExc_ValueError, "backend: '%s' was not built", name);
    } else if (gk_call_open(&call, queue)) {
        call.ctx.backend->describe(&call.ctx, text, sizeof text);
    }
    return gk_call_end(&call, call.failed ? NULL : PyUnicode_FromString(text));
}

static int execute(PyObject *module) {
    gk_module_state *state = PyModule_GetState(module);
    state->unsupported_error = PyErr_NewExceptionWithDoc(
        "grpokern.UnsupportedError", "A valid model, device or option that grpokern doesn't implement.",
        PyExc_ValueError, NULL);
    if (state->unsupported_error) state->exchange_name = PyUnicode_InternFromString("__dlpack_c_exchange_api__");
    bool failed =
        !state->exchange_name || PyModule_AddObjectRef(module, "UnsupportedError", state->unsupported_error) < 0 ||
        PyModule_AddIntConstant(module, "PAGE_TOKENS", GK_PAGE) < 0 || gk_add_pool(module) < 0 ||
        gk_add_step(module) < 0 || gk_add_head(module) < 0 || gk_add_layer(module) < 0 || gk_add_linear(module) < 0 ||
        gk_add_dualkv(module) < 0 || gk_add_engine(module) < 0 || gk_add_fingerprint(module) < 0;
    return failed ? -1 : 0;
}

static int traverse(PyObject *module, visitproc visit, void *arg) {
    gk_module_state *state = PyModule_GetState(module);
    Py_VISIT(state->unsupported_error);
    Py_VISIT(state->segments_type);
    Py_VISIT(state->plan_type);
    Py_VISIT(state->sequence_type);
    Py_VISIT(state->pool_type);
    return 0;
}

static int clear(PyObject *module) {
    gk_module_state *state = PyModule_GetState(module);
    Py_CLEAR(state->unsupported_error);
    Py_CLEAR(state->exchange_name);
    Py_CLEAR(state->segments_type);
    Py_CLEAR(state->plan_type);
    Py_CLEAR(state->sequence_type);
    Py_CLEAR(state->pool_type);
    return 0;
}

static void release(void *module) { (void)clear(module); }

static PyMethodDef functions[] = {
    {"backends", backends, METH_NOARGS, "backends()\n--\n\nThe names of the back ends that were built."},
    {"packed_ids", gk_packed_ids, METH_O,
     "packed_ids(ids, /)\n--\n\nA list of plain token ids as an int32 array, or None for anything else."},
    {"describe", describe, METH_VARARGS,
     "describe(backend, device, queue, /)\n--\n\nNames a device, or raises with the reason that it can't be used."},
    {0},
};

static PyModuleDef_Slot slots[] = {{Py_mod_exec, execute}, {0}};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "_grpokern",
    .m_doc = "grpokern's engine and kernels, over DLPack tensors. Internal: programs use `grpokern`.",
    .m_size = sizeof(gk_module_state),
    .m_methods = functions,
    .m_slots = slots,
    .m_traverse = traverse,
    .m_clear = clear,
    .m_free = release,
};

PyMODINIT_FUNC PyInit__grpokern(void) { /* NOLINT(bugprone-reserved-identifier) */
    return PyModuleDef_Init(&definition);
}
