/* Function run_layer: one layer of the training pass, forward or backward, without the GIL. */
#include "trained.h"

#include "delta.h"
#include "engine/training/layer.h"

typedef struct {
    PyObject *observer;
    bool raised;
} listener;

static void observe(void *user, const gk_event *event) {
    listener *l = user;
    if (l->raised) return;
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *result = PyObject_CallFunction(l->observer, "zziidd", event->op, event->kernel, event->registers,
                                             event->local_bytes, event->flops, event->bytes);
    l->raised = !result;
    Py_XDECREF(result);
    PyGILState_Release(gil);
}

/* The allocator's own error stands, so a user who runs out of memory gets torch's. */
static PyObject *allocated(gk_call *call, PyObject *allocate, size_t bytes) {
    PyObject *tensor = call->failed ? NULL : PyObject_CallFunction(allocate, "K", (unsigned long long)bytes);
    call->failed = !tensor;
    return tensor;
}

static gk_room room_in(gk_call *call, PyObject *tensor, const char *name, size_t bytes) {
    return (gk_room){(uintptr_t)gk_bytes_of(call, tensor, name, bytes), 0};
}

static bool has_dropout(const gk_trained_block *block) {
    return gk_has_dropout(&block->in) || gk_has_dropout(&block->out);
}

static PyObject *run_layer(PyObject *module, PyObject *args) {
    PyObject *out, *residual, *d_out, *saved, *description, *tensors, *gradients, *allocate, *queue;
    PyObject *like, *positions, *seed, *forward_plan, *backward_plan;
    listener heard = {0};
    if (!PyArg_ParseTuple(args, "OOOOOO!O(OOOOO)OOO:run_layer", &out, &residual, &d_out, &saved, &description,
                          &PyTuple_Type, &tensors, &gradients, &like, &positions, &seed, &forward_plan, &backward_plan,
                          &allocate, &heard.observer, &queue)) {
        return NULL;
    }
    const bool backward = d_out != Py_None, saves = saved != Py_None;
    const gk_mode mode = backward ? (saves ? GK_BACKWARD_FROM_SAVED : GK_FORWARD_AND_BACKWARD)
                                  : (saves ? GK_FORWARD_AND_SAVE : GK_FORWARD_ONLY);
    gk_call call = gk_call_begin(module);
    const gk_view in = GK_VIEW(&call, residual, "residual", GK_FLOAT32 | GK_VECTORS, 1, GK_ANY, GK_ANY);
    gk_pass pass = {.ctx = &call.ctx, .tokens = (int32_t)in.shape[1], .width = (int32_t)in.shape[2]};
    float *to = GK_VIEW(&call, out, "out", GK_FLOAT32 | GK_VECTORS | GK_WRITTEN, 1, pass.tokens, pass.width).data;
    const float *d =
        GK_VIEW(&call, d_out, "d_out", GK_FLOAT32 | GK_VECTORS | GK_OPTIONAL, 1, pass.tokens, pass.width).data;
    (void)GK_VIEW(&call, like, "the pass", GK_COMPUTE, GK_ANY);
    pass.dtype = call.dtype;
    pass.positions = GK_VIEW(&call, positions, "positions", GK_INT64, pass.tokens).data;
    pass.seed = GK_VIEW(&call, seed, "seed", GK_INT64 | GK_OPTIONAL, 1).data;
    if (!in.data || (call.ctx.backend != gk_cpu_backend() && pass.width > GK_MAX_WIDTH))
        gk_call_fail(&call, PyExc_ValueError, "residual is empty, or wider than a GPU takes");

    gk_trained_layer layer = {0};
    if (gk_call_open(&call, queue)) gk_read_trained_layer(&call, &layer, pass.width, description, tensors, gradients);
    if (!pass.seed && (has_dropout(&layer.attention) || has_dropout(&layer.mlp)))
        gk_call_fail(&call, PyExc_ValueError, "dropout needs a seed");
    gk_dualkv_shape shape = {.tokens = pass.tokens,
                             .q_heads = layer.heads.q_heads,
                             .kv_heads = layer.heads.kv_heads,
                             .head_dim = layer.heads.head_dim};
    if (gk_attends(&layer)) pass.forward_plan = gk_read_plan(&call, forward_plan, &shape);
    shape.backward = true;
    if (gk_attends(&layer) && backward) pass.backward_plan = gk_read_plan(&call, backward_plan, &shape);
    if (call.failed) return gk_call_end(&call, NULL);

    gk_room kept = {0}, spare = {0};
    (void)gk_lay_out(&pass, &layer, mode, &kept, &spare);
    PyObject *result = mode == GK_FORWARD_AND_SAVE ? allocated(&call, allocate, kept.bytes) : Py_NewRef(Py_None);
    if (saves) kept = room_in(&call, backward ? saved : result, "saved", kept.bytes);
    PyObject *scratch = allocated(&call, allocate, spare.bytes);
    spare = room_in(&call, scratch, "scratch", spare.bytes);
    const gk_layout layout = gk_lay_out(&pass, &layer, mode, &kept, &spare);
    if (heard.observer != Py_None) call.ctx.observe = observe, call.ctx.user = &heard, call.ctx.observes_all = true;
    GK_RUN(&call, gk_run_layer(&pass, &layer, &layout, mode, to, in.data, d));
    call.failed |= heard.raised;
    Py_XDECREF(scratch); /* the call's capsule holds it to the end */
    return gk_call_end(&call, result);
}

static PyMethodDef functions[] = {
    {"run_layer", run_layer, METH_VARARGS,
     "run_layer(out, residual, d_out, saved, layer, tensors, gradients, batch, allocate, observer, queue, /)\n--\n\n"
     "A decoder layer's forward, or with d_out its backward."},
    {0},
};

int gk_add_layer(PyObject *module) {
    const bool failed = PyModule_AddIntConstant(module, "MOST_ADAPTERS", GK_MOST_ADAPTERS) < 0 ||
                        PyModule_AddIntConstant(module, "WIDTH_STEP", GK_WIDTH_STEP) < 0 ||
                        PyModule_AddIntConstant(module, "GPU_DELTA_DIM", GK_GPU_DELTA_DIM) < 0 ||
                        PyModule_AddIntConstant(module, "HELD_UPDATES", GK_HELD_UPDATES) < 0 ||
                        PyModule_AddIntConstant(module, "MAX_WIDTH", GK_MAX_WIDTH) < 0;
    return failed ? -1 : PyModule_AddFunctions(module, functions);
}
