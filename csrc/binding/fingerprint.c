/* Function fingerprint: whether tensors hold what they held before, and whether they lie where they lay. */
#include "binding.h"

#include "engine/base.h"

typedef struct {
    GK_ARRAY(gk_piece) pieces;
    GK_ARRAY(uint64_t) sums;
    uint64_t values, places;
} prints;

static gk_status add_span(gk_context *ctx, prints *p, gk_piece span) {
    p->places += gk_word_print((uintptr_t)span.data, p->pieces.count, 0);
    p->values += gk_word_print((uint64_t)span.bytes, p->pieces.count, -1);
    for (int64_t at = 0; at < span.bytes; at += GK_PIECE_BYTES)
        GK_PUSH(ctx, p->pieces, ((gk_piece){(const char *)span.data + at, gk_min(GK_PIECE_BYTES, span.bytes - at)}));
    return GK_OK;
}

static gk_status sum_pieces(gk_context *ctx, prints *p, char *scratch) {
    GK_RESERVE(ctx, p->sums, p->pieces.count);
    p->sums.count = p->pieces.count;
    const gk_fingerprint_params params = {.sums = (uint64_t *)(scratch + GK_BYTES(p->pieces)),
                                          .pieces = (gk_piece *)scratch,
                                          .count = (int32_t)p->sums.count};
    GK_TRY(ctx->backend->upload(ctx, scratch, p->pieces.at, GK_BYTES(p->pieces)));
    GK_TRY(ctx->backend->fingerprint(ctx, &params));
    GK_TRY(ctx->backend->download(ctx, p->sums.at, params.sums, GK_BYTES(p->sums)));
    for (int64_t i = 0; i < p->sums.count; i++) p->values += p->sums.at[i];
    return GK_OK;
}

static PyObject *fingerprint(PyObject *module, PyObject *args) {
    PyObject *tensors, *allocate, *queue;
    if (!PyArg_ParseTuple(args, "O!OO:fingerprint", &PyTuple_Type, &tensors, &allocate, &queue)) return NULL;
    gk_call call = gk_call_begin(module);
    prints p = {0};
    for (Py_ssize_t i = 0; !call.failed && i < PyTuple_Size(tensors); i++)
        gk_call_check(&call, add_span(&call.ctx, &p, gk_span_of(&call, PyTuple_GetItem(tensors, i), "a weight")));
    if (p.pieces.count > 0 && gk_call_open(&call, queue)) {
        const size_t bytes = GK_BYTES(p.pieces) + (size_t)p.pieces.count * sizeof(uint64_t);
        PyObject *tensor = PyObject_CallFunction(allocate, "n", (Py_ssize_t)bytes);
        call.failed = !tensor;
        char *scratch = gk_bytes_of(&call, tensor, "scratch", bytes);
        Py_XDECREF(tensor);
        GK_RUN(&call, sum_pieces(&call.ctx, &p, scratch));
    }
    free(p.pieces.at);
    free(p.sums.at);
    return gk_call_end(
        &call, call.failed ? NULL : Py_BuildValue("(KK)", (unsigned long long)p.values, (unsigned long long)p.places));
}

static PyMethodDef functions[] = {
    {"fingerprint", fingerprint, METH_VARARGS,
     "fingerprint(tensors, allocate, queue, /)\n--\n\nA number for the tensors' bytes, and one for their addresses."},
    {0},
};

int gk_add_fingerprint(PyObject *module) { return PyModule_AddFunctions(module, functions); }
