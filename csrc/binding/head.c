/* The ops of the training head: from logits, or where the back end can, from their factors. */
#include "binding.h"

#include "training.h"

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

/* The logits' factors: `hidden` [rows, k], and `weight` [n, k]. */
static gk_product_params factors_of(gk_call *call, PyObject *hidden, PyObject *weight, gk_finish finish) {
    const gk_view x = GK_VIEW(call, hidden, "hidden", GK_COMPUTE, GK_ANY, GK_ANY);
    const gk_view w = GK_VIEW(call, weight, "weight", GK_COMPUTE, GK_ANY, x.shape[1]);
    const int32_t rows = (int32_t)x.shape[0], n = (int32_t)w.shape[0];
    return (gk_product_params){.x = x.data,
                               .weights = {{w.data}, {n}, 1},
                               .rows = rows,
                               .n = n,
                               .k = (int32_t)x.shape[1],
                               .finish = finish,
                               .dtype = call->dtype};
}

static bool can_fuse(gk_call *call, const gk_product_params *p, PyObject *queue) {
    if (!gk_call_open(call, queue) || !p->x || !p->weights.parts[0]) return false;
    const gk_training_ops *ops = call->ctx.backend->training;
    return ops->fuses && ops->fuses(&call->ctx, p);
}

static PyObject *run_fused(gk_call *call, const gk_product_params *p, PyObject *queue) {
    if (!can_fuse(call, p, queue)) gk_call_fail(call, PyExc_ValueError, "the back end has no fused head for this call");
    GK_RUN(call, call->ctx.backend->training->product(&call->ctx, p));
    return gk_call_end(call, Py_NewRef(Py_None));
}

static PyObject *head_scratch(PyObject *module, PyObject *args) {
    PyObject *hidden, *weight, *queue;
    if (!PyArg_ParseTuple(args, "OOO:head_scratch", &hidden, &weight, &queue)) return NULL;
    gk_call call = gk_call_begin(module);
    const gk_product_params p = factors_of(&call, hidden, weight, GK_FINISH_LOGPROB);
    const size_t bytes = can_fuse(&call, &p, queue) ? gk_logprob_scratch(1, p.n) : 0;
    return gk_call_end(&call, call.failed ? NULL : PyLong_FromSize_t(bytes));
}

static PyObject *head_forward(PyObject *module, PyObject *args) {
    PyObject *logprob, *entropy, *lse, *slopes, *factors, *hidden, *weight, *targets, *scratch, *queue;
    float inv_temperature, scale;
    if (!PyArg_ParseTuple(args, "OOOOOOOOffOO:head_forward", &logprob, &entropy, &lse, &slopes, &factors, &hidden,
                          &weight, &targets, &inv_temperature, &scale, &scratch, &queue)) {
        return NULL;
    }
    gk_call call = gk_call_begin(module);
    gk_product_params p = factors_of(&call, hidden, weight, GK_FINISH_LOGPROB);
    p.head.inv_temperature = inv_temperature, p.scale = scale;
    p.head.targets = GK_VIEW(&call, targets, "targets", GK_INT64, p.rows).data;
    p.head.logprob = GK_VIEW(&call, logprob, "logprob", GK_FLOAT32 | GK_WRITTEN, p.rows).data;
    p.head.entropy = GK_VIEW(&call, entropy, "entropy", GK_FLOAT32 | GK_WRITTEN | GK_OPTIONAL, p.rows).data;
    p.head.lse = GK_VIEW(&call, lse, "lse", GK_FLOAT32 | GK_WRITTEN, p.rows).data;
    p.head.d_logits = GK_VIEW(&call, slopes, "slopes", GK_COMPUTE | GK_WRITTEN | GK_OPTIONAL, p.rows, p.n).data;
    p.factors =
        GK_VIEW(&call, factors, "factors", GK_FLOAT32 | GK_WRITTEN | (p.head.d_logits ? 0 : GK_OPTIONAL), p.rows).data;
    p.scratch = gk_bytes_of(&call, scratch, "scratch", gk_logprob_scratch(p.rows, p.n));
    return run_fused(&call, &p, queue);
}

static PyObject *head_backward(PyObject *module, PyObject *args) {
    PyObject *d_logits, *d_logprob, *d_entropy, *entropy, *lse, *hidden, *weight, *targets, *queue;
    int first_word, vocab;
    float inv_temperature;
    if (!PyArg_ParseTuple(args, "OOOOOOOOiifO:head_backward", &d_logits, &d_logprob, &d_entropy, &entropy, &lse,
                          &hidden, &weight, &targets, &first_word, &vocab, &inv_temperature, &queue)) {
        return NULL;
    }
    gk_call call = gk_call_begin(module);
    gk_product_params p = factors_of(&call, hidden, weight, GK_FINISH_D_LOGITS);
    gk_logprob_params *h = &p.head;
    p.first_word = first_word, h->vocab = vocab, h->inv_temperature = inv_temperature;
    h->targets = GK_VIEW(&call, targets, "targets", GK_INT64, p.rows).data;
    h->d_logits = GK_VIEW(&call, d_logits, "d_logits", GK_COMPUTE | GK_WRITTEN, p.rows, p.n).data;
    h->d_logprob = GK_VIEW(&call, d_logprob, "d_logprob", GK_FLOAT32, p.rows).data;
    h->d_entropy = GK_VIEW(&call, d_entropy, "d_entropy", GK_FLOAT32 | GK_OPTIONAL, p.rows).data;
    h->entropy = GK_VIEW(&call, entropy, "entropy", GK_FLOAT32 | (h->d_entropy ? 0 : GK_OPTIONAL), p.rows).data;
    h->lse = GK_VIEW(&call, lse, "lse", GK_FLOAT32, p.rows).data;
    return run_fused(&call, &p, queue);
}

static PyMethodDef functions[] = {
    {"head_scratch", head_scratch, METH_VARARGS,
     "head_scratch(hidden, weight, queue, /)\n--\n\n"
     "The bytes that head_forward needs for each row, or 0 if the back end has no fused head for these."},
    {"head_forward", head_forward, METH_VARARGS,
     "head_forward(logprob, entropy, lse, slopes, factors, hidden, weight, targets, inv_temperature, scale, scratch, "
     "queue, "
     "/)\n--\n\nlogprob_forward of hidden weight^T. Rows of `slopes`, times their `factors`, get scale * (1 at the "
     "target - the probabilities)."},
    {"head_backward", head_backward, METH_VARARGS,
     "head_backward(d_logits, d_logprob, d_entropy, entropy, lse, hidden, weight, targets, first_word, vocab, "
     "inv_temperature, queue, /)\n--\n\nlogprob_backward of hidden weight^T, where `weight` is a slice of the words."},
    {"logprob_forward", logprob_forward, METH_VARARGS,
     "logprob_forward(logprob, entropy, lse, logits, targets, inv_temperature, queue, /)\n--\n\n"
     "Each row's log-prob of its target, entropy and log-sum-exp."},
    {"logprob_backward", logprob_backward, METH_VARARGS,
     "logprob_backward(d_logits, d_logprob, d_entropy, entropy, lse, logits, targets, inv_temperature, queue, "
     "/)\n--\n\n"
     "The gradient of logprob_forward with respect to the logits."},
    {0},
};

int gk_add_head(PyObject *module) { return PyModule_AddFunctions(module, functions); }
