/* The training head's ops, and the engine's matrix product on its own for tests and benchmarks. */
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

/* The ops without a head size take the same dtypes as attention. */
static void check_dtype(gk_call *call) { gk_check_heads(call, 1, 1, 64); }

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
        if (p.dtype != GK_F32) check_dtype(&call);
        GK_RUN(&call, call.ctx.backend->logprob_backward(&call.ctx, &p));
    }
    return gk_call_end(&call, Py_NewRef(Py_None));
}

static PyObject *linear(PyObject *module, PyObject *args) {
    PyObject *out, *x, *scratch, *queue, *weights[3], *biases[3];
    int kind;
    if (!PyArg_ParseTuple(args, "OO(OOO)(OOO)iOO:linear", &out, &x, &weights[0], &weights[1], &weights[2], &biases[0],
                          &biases[1], &biases[2], &kind, &scratch, &queue)) {
        return NULL;
    }
    gk_call call = gk_call_begin(module);
    gk_view view = GK_VIEW(&call, x, "x", GK_COMPUTE, GK_ANY, GK_ANY);
    gk_linear_params p = {
        .x = view.data, .rows = (int32_t)view.shape[0], .k = (int32_t)view.shape[1], .kind = kind, .dtype = call.dtype};
    int64_t width = 0;
    for (; p.count < 3 && weights[p.count] != Py_None; p.count++) {
        bool paired = kind == GK_LINEAR_SWIGLU && p.count > 0;
        view = GK_VIEW(&call, weights[p.count], "weight", GK_COMPUTE, paired ? width : GK_ANY, p.k);
        const void *bias = GK_VIEW(&call, biases[p.count], "bias", GK_COMPUTE | GK_OPTIONAL, view.shape[0]).data;
        p.matrices[p.count] = (gk_matrix){.weight = view.data, .bias = bias, .n = (int32_t)view.shape[0]};
        if (!view.data) gk_call_fail(&call, PyExc_ValueError, "weight is empty");
        if (!paired) width += view.shape[0];
    }
    if (!(kind == GK_LINEAR_CONCAT   ? p.count > 0
          : kind == GK_LINEAR_SWIGLU ? p.count == 2
                                     : kind == GK_LINEAR_LOGITS && p.count == 1)) {
        gk_call_fail(&call, PyExc_ValueError, "kind %d doesn't go with %d weights", kind, p.count);
    }
    p.out = GK_VIEW(&call, out, "out", (kind == GK_LINEAR_LOGITS ? GK_FLOAT32 : GK_COMPUTE) | GK_WRITTEN, p.rows, width)
                .data;
    if (gk_call_open(&call, queue) && p.rows > 0) {
        check_dtype(&call);
        size_t bytes = call.ctx.backend->linear_scratch(p.rows, p.k, kind == GK_LINEAR_SWIGLU ? width : 0);
        p.scratch = gk_bytes_of(&call, scratch, "scratch", bytes);
        GK_RUN(&call, call.ctx.backend->linear(&call.ctx, &p));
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
    {"linear", linear, METH_VARARGS,
     "linear(out, x, weights, biases, kind, scratch, queue, /)\n--\n\nThe engine's matrix product."},
    {0},
};

int gk_add_dense_ops(PyObject *module) { return PyModule_AddFunctions(module, functions); }
