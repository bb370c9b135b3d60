/* A call's life: its back end, its first error, and statuses as exceptions. */
#include "binding.h"

gk_call gk_call_begin(PyObject *module) {
    gk_call call = {.module = module, .capsules = PyList_New(0), .prefix = ""};
    call.failed = !call.capsules;
    return call;
}

void gk_call_fail(gk_call *call, PyObject *type, const char *format, ...) {
    if (call->failed) return;
    call->failed = true;
    va_list arguments;
    va_start(arguments, format);
    PyErr_FormatV(type, format, arguments);
    va_end(arguments);
}

PyObject *gk_exception_for(const gk_call *call, gk_status status) {
    const gk_module_state *state = PyModule_GetState(call->module);
    return status == GK_INVALID       ? PyExc_ValueError
           : status == GK_UNSUPPORTED ? state->unsupported_error
           : status == GK_NO_MEMORY   ? PyExc_MemoryError
           : status == GK_NOT_FINITE  ? PyExc_FloatingPointError
                                      : PyExc_RuntimeError;
}

void gk_call_check(gk_call *call, gk_status status) {
    if (status == GK_OK) return;
    if (PyErr_Occurred()) call->failed = true; /* a hook raised, and that is the real cause */
    gk_call_fail(call, gk_exception_for(call, status), "%s", call->ctx.error);
}

bool gk_call_open(gk_call *call, PyObject *queue) {
    unsigned long long stream = 0;
    if (call->failed || !PyArg_Parse(queue, "(Ki)", &stream, &call->ctx.threads)) {
        call->failed = true;
        return false;
    }
    if (call->ctx.threads < 1) gk_call_fail(call, PyExc_ValueError, "queue: the thread count must be 1 or more");
    const char *portable = getenv("GRPOKERN_PORTABLE");
    call->ctx.portable = portable && strcmp(portable, "1") == 0;
    call->ctx.stream = (void *)(uintptr_t)stream; /* NOLINT(performance-no-int-to-ptr) */
    if (!call->failed) gk_call_check(call, call->ctx.backend->open(&call->ctx));
    call->open = !call->failed;
    return call->open;
}

void gk_let_go(PyObject *object) {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    Py_XDECREF(object);
    PyErr_Restore(type, value, traceback);
}

PyObject *gk_call_end(gk_call *call, PyObject *result) {
    if (call->open) call->ctx.backend->close(&call->ctx);
    gk_let_go(call->capsules);
    if (call->failed) gk_let_go(result);
    return call->failed ? NULL : result;
}

void gk_check_heads(gk_call *call, int64_t q_heads, int64_t kv_heads, int64_t head_dim) {
    if (q_heads < 1 || kv_heads < 1 || q_heads % kv_heads != 0) {
        gk_call_fail(call, PyExc_ValueError, "q has %lld heads, which is not a positive multiple of k's %lld",
                     (long long)q_heads, (long long)kv_heads);
    }
    if (!call->failed) gk_call_check(call, call->ctx.backend->supports(&call->ctx, call->dtype, (int32_t)head_dim));
}

void gk_read_rotation(gk_call *call, gk_heads *heads, PyObject *inv_freq, const char *name) {
    const gk_view view = GK_VIEW(call, inv_freq, name, GK_FLOAT32 | GK_OPTIONAL, GK_ANY);
    if (inv_freq != Py_None && (view.shape[0] < 1 || view.shape[0] > heads->head_dim / 2)) {
        gk_call_fail(call, PyExc_ValueError, "%s%s has shape [%lld], and a head has %d pairs to rotate", call->prefix,
                     name, (long long)view.shape[0], heads->head_dim / 2);
    }
    heads->inv_freq = view.data, heads->rotated = view.data ? 2 * (int32_t)view.shape[0] : heads->head_dim;
}
