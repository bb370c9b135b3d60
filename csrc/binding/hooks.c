#include "hooks.h"

#include <time.h>

static const double LOOK_SECONDS = 0.05; /* between checks for Ctrl-C: taking the GIL can cost 5 ms */

static double now(void) {
    struct timespec time;
    (void)clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static bool interrupted(void *user) {
    gk_hooks *h = user;
    if (h->raised || gk_signal(h) == GK_STOP_NOW) return true;
    if (h->look == Py_None || now() < h->next_look) return false;
    PyGILState_STATE gil = PyGILState_Ensure();
    h->raised = PyErr_CheckSignals() < 0;
    if (!h->raised) {
        PyObject *result = PyObject_CallNoArgs(h->look);
        h->raised = !result;
        Py_XDECREF(result);
    }
    PyGILState_Release(gil);
    h->next_look = now() + LOOK_SECONDS;
    return h->raised;
}

static void observe(void *user, const gk_event *event) {
    gk_hooks *h = user;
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
    gk_hooks *h = user;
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
    gk_let_go(buffer->owner);
    PyGILState_Release(gil);
}

gk_allocator gk_allocator_of(gk_hooks *hooks) { return (gk_allocator){allocate, release, hooks}; }

void gk_watch(gk_hooks *hooks, PyObject *look, PyObject *observer, const int32_t *signal) {
    hooks->look = look, hooks->observer = observer, hooks->signal = signal;
    hooks->next_look = now() + LOOK_SECONDS;
    gk_context *ctx = &hooks->call->ctx;
    ctx->interrupted = interrupted, ctx->user = hooks;
    if (observer != Py_None) ctx->observe = observe;
}
