/* The ops of `score` around its attention: RoPE and the head. */
#include "binding.h"

static gk_rotated rotated_of(gk_call *call, const gk_rotate_params *p, PyObject *out, PyObject *in, const char *name) {
    gk_view to = GK_VIEW(call, out, name, GK_COMPUTE | GK_WRITTEN, p->tokens, GK_ANY, p->head_dim);
    gk_view from =
        GK_VIEW(call, in, name, GK_COMPUTE | GK_OR_FLOAT32 | GK_STRIDED, p->tokens, to.shape[1], p->head_dim);
    return (gk_rotated){to.data, gk_values_in(from), from.strides[0], from.strides[1], (int32_t)to.shape[1]};
}

static PyObject *rotate(PyObject *module, PyObject *args) {
    PyObject *q_out, *k_out, *q, *k, *cosines, *sines, *queue;
    int transposed;
    if (!PyArg_ParseTuple(args, "OOOOOOpO:rotate", &q_out, &k_out, &q, &k, &cosines, &sines, &transposed, &queue)) {
        return NULL;
    }
    gk_call call = gk_call_begin(module);
    gk_view view = GK_VIEW(&call, cosines, "cosines", GK_FLOAT32, GK_ANY, 1, GK_ANY);
    gk_rotate_params p = {.cosines = view.data,
                          .tokens = (int32_t)view.shape[0],
                          .head_dim = (int32_t)view.shape[2],
                          .transposed = transposed};
    p.sines = GK_VIEW(&call, sines, "sines", GK_FLOAT32, p.tokens, 1, p.head_dim).data;
    p.q = rotated_of(&call, &p, q_out, q, "q");
    p.k = rotated_of(&call, &p, k_out, k, "k");
    p.dtype = call.dtype;
    if (((uintptr_t)p.cosines | (uintptr_t)p.sines) % GK_CUDA_ALIGN != 0)
        gk_call_fail(&call, PyExc_ValueError, "the tables are not aligned");
    if (gk_call_open(&call, queue) && p.tokens > 0) {
        gk_check_heads(&call, p.q.heads, p.k.heads, p.head_dim);
        GK_RUN(&call, call.ctx.backend->rotate(&call.ctx, &p));
    }
    return gk_call_end(&call, Py_NewRef(Py_None));
}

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
    {"rotate", rotate, METH_VARARGS,
     "rotate(q_out, k_out, q, k, cosines, sines, transposed, queue, /)\n--\n\nRoPE, or its gradient."},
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
