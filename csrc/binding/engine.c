/* Type Engine: requests in, results out. One thread at a time may use it. */
#include "hooks.h"
#include "request.h"
#include "weights.h"

#include "engine/rollout/engine.h"

typedef struct job {
    gk_request request;
    long long ticket;
    PyObject *capsules; /* keep the request's inputs alive */
    struct job *next;
} job;

typedef struct {
    PyObject ob_base;
    gk_engine engine;
    gk_hooks hooks;
    const gk_backend *backend; /* NULL until it is loaded, and once it is closed */
    int device;
    PyObject *weights; /* the capsules that keep the model's tensors alive */
    job *jobs;
    long long tickets; /* given out */
    bool closed;
} engine_object;

static PyObject *engine_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    int keeps, most_rows, fixed;
    Py_ssize_t bytes;
    PyObject *allocate;
    if (!PyArg_ParseTuple(args, "pinpO:Engine", &keeps, &most_rows, &bytes, &fixed, &allocate)) return NULL;
    if (most_rows < 1 || bytes < 0) return PyErr_Format(PyExc_ValueError, "Engine: a size is out of range");
    engine_object *self = (engine_object *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->hooks.allocate = Py_NewRef(allocate);
    self->engine.most_rows = most_rows;
    self->engine.sizing = (gk_sizing){.bytes = (size_t)bytes, .fixed = fixed, .keeps = keeps};
    self->engine.memory.allocator = gk_allocator_of(&self->hooks);
    return (PyObject *)self;
}

/* Begins a call, which has the engine to itself until `leave`. */
static void enter(engine_object *self, gk_call *call) {
    *call = gk_call_begin(PyType_GetModule(Py_TYPE((PyObject *)self)));
    if (self->hooks.call) gk_call_fail(call, PyExc_RuntimeError, "the engine is in use");
    if (call->failed) return;
    self->hooks.call = call, self->hooks.raised = false;
    call->ctx.backend = self->backend, call->ctx.device = self->device, call->device_from = "the model";
}

static bool open_loaded(const engine_object *self, gk_call *call, PyObject *queue) {
    if (!self->backend) gk_call_fail(call, PyExc_RuntimeError, "the engine has no model, or is closed");
    return gk_call_open(call, queue);
}

static PyObject *leave(engine_object *self, gk_call *call, PyObject *result) {
    if (self->hooks.call == call) self->hooks.call = NULL;
    return gk_call_end(call, result);
}

/* Ends the job at `link`, and takes it off the list. */
static void remove_job(engine_object *self, job **link) {
    job *j = *link;
    *link = j->next;
    gk_engine_cancel(&self->engine, &j->request);
    gk_request_destroy(&j->request);
    gk_let_go(j->capsules);
    free(j);
}

static job **find_job(engine_object *self, long long ticket) {
    job **link = &self->jobs;
    while (*link && (*link)->ticket != ticket) link = &(*link)->next;
    return link;
}

static PyObject *engine_load(PyObject *object, PyObject *args) {
    engine_object *self = (engine_object *)object;
    PyObject *weights, *tuned, *queue;
    if (!PyArg_ParseTuple(args, "OOO:load", &weights, &tuned, &queue)) return NULL;
    gk_call call;
    enter(self, &call);
    if (self->closed) gk_call_fail(&call, PyExc_RuntimeError, "the engine is closed");
    gk_model model = {0};
    gk_read_model(&call, weights, &model);
    gk_view table = GK_VIEW(&call, tuned, "tuned", GK_INT32 | GK_ON_HOST, GK_ANY, sizeof(gk_tuned) / sizeof(int32_t));
    model.tuned = table.data, model.tuned_count = (int32_t)table.shape[0];
    const bool opened = gk_call_open(&call, queue);
    for (const gk_head_shape *h = model.heads; opened && h < model.heads + 2; h++)
        gk_check_heads(&call, h->q_heads, h->kv_heads, h->head_dim);
    const gk_layer *unused = self->engine.model.layers;
    if (!call.failed) gk_call_check(&call, gk_engine_load(&call.ctx, &self->engine, &model));
    free((void *)(call.failed ? model.layers : unused));
    if (!call.failed) {
        PyObject *old = self->weights;
        self->weights = call.capsules, call.capsules = old;
        self->backend = call.ctx.backend, self->device = call.ctx.device;
    }
    return leave(self, &call, Py_NewRef(Py_None));
}

static PyObject *engine_submit(PyObject *object, PyObject *args) {
    engine_object *self = (engine_object *)object;
    PyObject *request, *queue;
    if (!PyArg_ParseTuple(args, "OO:submit", &request, &queue)) return NULL;
    job *j = calloc(1, sizeof *j);
    if (!j) return PyErr_NoMemory();
    gk_call call;
    enter(self, &call);
    PyObject *ticket = call.failed ? NULL : PyLong_FromLongLong(j->ticket = ++self->tickets);
    call.failed = !ticket;
    if (open_loaded(self, &call, queue)) gk_read_request(&call, request, &j->request);
    if (!call.failed) gk_call_check(&call, gk_engine_submit(&call.ctx, &self->engine, &j->request));
    if (call.failed) {
        gk_request_destroy(&j->request);
        free(j);
    } else {
        j->capsules = Py_NewRef(call.capsules), j->next = self->jobs;
        self->jobs = j;
    }
    return leave(self, &call, ticket);
}

static gk_status take_turns(gk_context *ctx, gk_engine *e, const gk_hooks *hooks) {
    for (const int64_t ended = e->ended; e->scheduler.unfinished > 0;) {
        GK_TRY(gk_engine_turn(ctx, e));
        if (e->ended > ended || gk_signal(hooks) != GK_GO_ON) break;
        GK_TRY(gk_check_interrupt(ctx));
    }
    return GK_OK;
}

static PyObject *outcome_of(const gk_call *call, const gk_request *request) {
    if (request->status == GK_OK) return gk_results_of(request);
    return PyObject_CallFunction(gk_exception_for(call, request->status), "s", request->error);
}

static PyObject *engine_run(PyObject *object, PyObject *args) {
    engine_object *self = (engine_object *)object;
    PyObject *signal, *look, *observer, *queue;
    if (!PyArg_ParseTuple(args, "OOOO:run", &signal, &look, &observer, &queue)) return NULL;
    gk_call call;
    enter(self, &call);
    const int32_t *flag = GK_VIEW(&call, signal, "signal", GK_INT32 | GK_ON_HOST, 1).data;
    if (!open_loaded(self, &call, queue)) return leave(self, &call, NULL);
    gk_watch(&self->hooks, look, observer, flag);
    GK_RUN(&call, take_turns(&call.ctx, &self->engine, &self->hooks));
    PyObject *outcomes = call.failed || self->hooks.raised ? NULL : PyList_New(0);
    call.failed = !outcomes;
    for (job **link = &self->jobs; *link && !call.failed;) {
        if ((*link)->request.ended) {
            PyObject *pair = Py_BuildValue("(LN)", (*link)->ticket, outcome_of(&call, &(*link)->request));
            call.failed = !pair || PyList_Append(outcomes, pair) < 0;
            Py_XDECREF(pair);
            remove_job(self, link);
        } else {
            link = &(*link)->next;
        }
    }
    while (call.failed && self->jobs) remove_job(self, &self->jobs);
    return leave(self, &call, outcomes);
}

static PyObject *engine_cancel(PyObject *object, PyObject *args) {
    engine_object *self = (engine_object *)object;
    long long ticket;
    if (!PyArg_ParseTuple(args, "L:cancel", &ticket)) return NULL;
    gk_call call;
    enter(self, &call);
    job **link = find_job(self, ticket);
    if (*link && !call.failed) remove_job(self, link);
    return leave(self, &call, Py_NewRef(Py_None));
}

static PyObject *engine_progress(PyObject *object, PyObject *args) {
    long long ticket;
    if (!PyArg_ParseTuple(args, "L:progress", &ticket)) return NULL;
    const job *j = *find_job((engine_object *)object, ticket);
    return PyLong_FromLongLong(j ? j->request.stats.tokens + j->request.stats.unused : 0);
}

static PyObject *engine_busy_pages(PyObject *object, void *Py_UNUSED(closure)) {
    const gk_tree *tree = &((engine_object *)object)->engine.scheduler.tree;
    return PyLong_FromLongLong(tree->cache.page_count - gk_tree_room(tree));
}

static void close_engine(engine_object *self) {
    if (self->closed) return;
    self->closed = true;
    while (self->jobs) remove_job(self, &self->jobs);
    gk_engine_destroy(self->backend, &self->engine);
    free((void *)self->engine.model.layers);
    self->engine = (gk_engine){0};
    self->backend = NULL;
    gk_let_go(self->weights);
}

static PyObject *engine_close(PyObject *object, PyObject *Py_UNUSED(args)) {
    engine_object *self = (engine_object *)object;
    gk_call call;
    enter(self, &call);
    if (!call.failed) close_engine(self);
    return leave(self, &call, Py_NewRef(Py_None));
}

static void engine_dealloc(PyObject *object) {
    engine_object *self = (engine_object *)object;
    close_engine(self);
    gk_let_go(self->hooks.allocate);
    gk_free_object(object);
}

static PyGetSetDef properties[] = {
    {.name = "busy_pages", .get = engine_busy_pages, .doc = "The cache's pages that running samples hold."}, {0}};
static PyMethodDef methods[] = {
    {"load", engine_load, METH_VARARGS,
     "load($self, weights, tuned, queue, /)\n--\n\nTakes the weights. A second time they must have the same values."},
    {"submit", engine_submit, METH_VARARGS, "submit($self, request, queue, /)\n--\n\nQueues it, and gives a ticket."},
    {"run", engine_run, METH_VARARGS,
     "run($self, signal, look, observer, queue, /)\n--\n\nRuns until a request ends or `signal` is set. Gives the "
     "ticket of each that ended, with its results or an exception. If it raises, all have been cancelled."},
    {"cancel", engine_cancel, METH_VARARGS, "cancel($self, ticket, /)\n--\n\nDrops a request, if it is still there."},
    {"progress", engine_progress, METH_VARARGS,
     "progress($self, ticket, /)\n--\n\nHow much of its rows' max_new_tokens is behind a request. For `look`."},
    {"close", engine_close, METH_NOARGS, "close($self, /)\n--\n\nDrops the requests, and gives all memory back."},
    {0},
};
static PyType_Slot slots[] = {
    {Py_tp_doc, "Engine(keeps, most_rows, cache_bytes, cache_fixed, allocate, /)\n--\n\n"
                "A KV cache, step graphs and a scheduler."},
    {Py_tp_new, engine_new},
    {Py_tp_dealloc, engine_dealloc},
    {Py_tp_getset, properties},
    {Py_tp_methods, methods},
    {0},
};

int gk_add_engine(PyObject *module) {
    static PyType_Spec spec = {"_grpokern.Engine", sizeof(engine_object), 0, Py_TPFLAGS_DEFAULT, slots};
    PyObject *type = gk_add_type(module, &spec);
    Py_XDECREF(type);
    bool failed = !type || PyModule_AddIntConstant(module, "HEAD_ROWS", GK_HEAD_ROWS) < 0 ||
                  PyModule_AddIntConstant(module, "SUM_TILE", GK_SUM_TILE) < 0 ||
                  PyModule_AddIntConstant(module, "RETURN_SOON", GK_RETURN_SOON) < 0 ||
                  PyModule_AddIntConstant(module, "STOP_NOW", GK_STOP_NOW) < 0;
    return failed ? -1 : 0;
}
