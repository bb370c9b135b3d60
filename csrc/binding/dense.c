/* The training head's ops. */
#include "binding.h"

static PyObject *logprob_forward(PyObject *module, PyObject *args) {
    PyObject *logprob, *entropy, *lse, *logits, *targets, *queue;
    gk_logprob_params p = {.dtype = GK_F32};
    if (!PyArg_ParseTuple(args, "OOOOOfO:logprob_forward", &logprob, &entropy, &lse, &logits, &targets,
                          &p.inv_temperature, &queue)) {
        return NULL;
    }
    gk_call call = gk_call_begin(module);
    gk_view view = GK_VIEW(&call, logits, "logits", GK_FLOAT32, GK_ANY, GK_ANY);
    p.logits = view.data, p.rows = (int32_t)view.shape[0], p.vocab = (int32_t)view.shape[1];
    p.targets = GK_VIEW(&call, targets, "targets", GK_INT64, p.rows).data;
    p.logprob = GK_VIEW(&call, logprob, "logprob", GK_FLOAT32 | GK_WRITTEN, p.rows).data;
    p.entropy = GK_VIEW(&call, entropy, "entropy", GK_FLOAT32 | GK_WRITTEN | GK_OPTIONAL, p.rows).data;
    p.lse = GK_VIEW(&call, lse, "lse", GK_FLOAT32 | GK_WRITTEN, p.rows).data;
    if (p.vocab == 0) gk_call_fail(&call, PyExc_ValueError, "logits has no columns");
    if (gk_call_open(&call, queue) && p.rows > 0) GK_RUN(&call, call.ctx.backend->logprob_forward(&call.ctx, &p));
    return gk_call_end(&call, Py_NewRef(Py_None));
}

static PyObject *logprob_backward(PyObject *module, PyObject *args) {
    PyObject *d_logits, *d_logprob, *d_entropy, *entropy, *lse, *logits, *targets, *queue;
    gk_logprob_params p = {0};
    if (!PyArg_ParseTuple(args, "OOOOOOOfO:logprob_backward", &d_logits, &d_logprob, &d_entropy, &entropy, &lse,
                          &logits, &targets, &p.inv_temperature, &queue)) {
        return NULL;
    }
    gk_call call = gk_call_begin(module);
    gk_view view = GK_VIEW(&call, logits, "logits", GK_FLOAT32, GK_ANY, GK_ANY);
    p.logits = view.data, p.rows = (int32_t)view.shape[0], p.vocab = (int32_t)view.shape[1];
    p.targets = GK_VIEW(&call, targets, "targets", GK_INT64, p.rows).data;
    p.d_logits = GK_VIEW(&call, d_logits, "d_logits", GK_COMPUTE | GK_WRITTEN, p.rows, p.vocab).data;
    p.d_logprob = GK_VIEW(&call, d_logprob, "d_logprob", GK_FLOAT32, p.rows).data;
    p.d_entropy = GK_VIEW(&call, d_entropy, "d_entropy", GK_FLOAT32 | GK_OPTIONAL, p.rows).data;
    p.entropy = GK_VIEW(&call, entropy, "entropy", GK_FLOAT32 | (p.d_entropy ? 0 : GK_OPTIONAL), p.rows).data;
    p.lse = GK_VIEW(&call, lse, "lse", GK_FLOAT32, p.rows).data;
    p.dtype = call.dtype;
    if (gk_call_open(&call, queue) && p.rows > 0 && p.vocab > 0) {
        if (p.dtype != GK_F32) gk_check_dtype(&call);
        GK_RUN(&call, call.ctx.backend->logprob_backward(&call.ctx, &p));
    }
    return gk_call_end(&call, Py_NewRef(Py_None));
}

static PyMethodDef functions[] = {
    {"logprob_forward", logprob_forward, METH_VARARGS,
     "logprob_forward(logprob, entropy, lse, logits, targets, inv_temperature, queue, /)\n--\n\n"
     "Each row's log-prob of its target, entropy and log-sum-exp."},
    {"logprob_backward", logprob_backward, METH_VARARGS,
     "logprob_backward(d_logits, d_logprob, d_entropy, entropy, lse, logits, targets, inv_temperature, queue, "
     "/)\n--\n\n"
     "The gradient of logprob_forward with respect to the logits."},
    {0},
};

int gk_add_dense_ops(PyObject *module) { return PyModule_AddFunctions(module, functions); }
