/* The engine's matrix product on its own, and the ways in which it can run: for tuning and tests. */
#include "binding.h"

#include "engine/rollout/decode.h"
#include "quantised.h"

/* Reads the factors, which fix the product's shape. */
static gk_linear_params product_of(gk_call *call, PyObject *x, PyObject *weights[3], int kind) {
    gk_view view = GK_VIEW(call, x, "x", GK_COMPUTE, GK_ANY, GK_ANY);
    gk_linear_params p = {.x = view.data,
                          .rows = (int32_t)view.shape[0],
                          .k = (int32_t)view.shape[1],
                          .kind = kind,
                          .dtype = call->dtype};
    for (; p.count < 3 && weights[p.count] != Py_None; p.count++) {
        const int64_t n = kind == GK_LINEAR_SWIGLU && p.count > 0 ? p.matrices[0].n : GK_ANY;
        if (PyTuple_Check(weights[p.count])) {
            p.matrices[p.count] = gk_read_quantised(call, weights[p.count], "weight", n, p.k);
            continue;
        }
        view = GK_VIEW(call, weights[p.count], "weight", GK_COMPUTE, n, p.k);
        p.matrices[p.count] = (gk_matrix){.weight = view.data, .n = (int32_t)view.shape[0]};
        if (!view.data) gk_call_fail(call, PyExc_ValueError, "weight is empty");
    }
    if (!(kind == GK_LINEAR_CONCAT   ? p.count > 0
          : kind == GK_LINEAR_SWIGLU ? p.count == 2
                                     : (kind == GK_LINEAR_LOGITS || kind == GK_LINEAR_RESIDUAL) && p.count == 1)) {
        gk_call_fail(call, PyExc_ValueError, "kind %d doesn't go with %d weights", kind, p.count);
    }
    return p;
}

static void read_tiling(gk_call *call, gk_linear_params *p, PyObject *given) {
    const gk_backend *backend = call->ctx.backend;
    gk_tiling *t = &p->tiling;
    if (!call->failed && gk_any_quantised(p->matrices) && !(backend->takes_quantised && backend->takes_quantised(p)))
        gk_call_fail(call, PyExc_ValueError, "weights: these must be expanded first");
    if (call->failed || !backend->default_tiling) return;
    if (given == Py_None) {
        *t = backend->default_tiling(&call->ctx, p);
    } else if (!PyArg_Parse(given, "(iiiii)", &t->route, &t->rows, &t->columns, &t->splits, &t->stages)) {
        call->failed = true;
    } else if (!backend->can_tile(&call->ctx, p, t)) {
        gk_call_fail(call, PyExc_ValueError, "tiling: %R can't run this product", given);
    }
}

static gk_squares squares_of(gk_call *call, PyObject *tensor, int32_t rows, int64_t parts, int flags) {
    return (gk_squares){GK_VIEW(call, tensor, "squares", GK_FLOAT32 | flags, rows, gk_round_up(parts, 4)).data,
                        (int32_t)parts};
}

static void read_fusion(gk_call *call, gk_linear_params *p, PyObject *given) {
    PyObject *x_squares, *gained, *gain, *squares, *tile_sums;
    gk_fusion *f = &p->fusion;
    int parts;
    if (given == Py_None) return;
    if (!gk_is_fused(p->tiling)) gk_call_fail(call, PyExc_ValueError, "fusion: this route has none");
    if (call->failed || !PyArg_Parse(given, "(OifOOOOf)", &x_squares, &parts, &f->eps, &gained, &gain, &squares,
                                     &tile_sums, &f->inv_temperature)) {
        call->failed = true;
        return;
    }
    const int32_t n = p->matrices[0].n;
    f->x_squares = squares_of(call, x_squares, p->rows, gk_max(parts, 1), GK_OPTIONAL);
    if (p->kind == GK_LINEAR_LOGITS) {
        f->tile_sums = GK_VIEW(call, tile_sums, "tile_sums", GK_FLOAT32 | GK_WRITTEN | GK_OPTIONAL, p->rows,
                               gk_ceil_div(n, GK_SUM_TILE), 2)
                           .data;
    } else if (p->kind == GK_LINEAR_RESIDUAL && gained != Py_None) {
        f->gained = GK_VIEW(call, gained, "gained", GK_COMPUTE | GK_WRITTEN, p->rows, n).data;
        f->gain = GK_GAIN(call, gain, "gain", 0, n);
        f->squares = squares_of(call, squares, p->rows, gk_ceil_div(n, p->tiling.columns), GK_WRITTEN);
    }
}

static PyObject *linear(PyObject *module, PyObject *args) {
    PyObject *out, *x, *scratch, *queue, *weights[3], *biases[3], *tiling = Py_None, *fusion = Py_None;
    int kind;
    if (!PyArg_ParseTuple(args, "OO(OOO)(OOO)iOO|OO:linear", &out, &x, &weights[0], &weights[1], &weights[2],
                          &biases[0], &biases[1], &biases[2], &kind, &scratch, &queue, &tiling, &fusion)) {
        return NULL;
    }
    gk_call call = gk_call_begin(module);
    gk_linear_params p = product_of(&call, x, weights, kind);
    for (int i = 0; i < p.count; i++) {
        p.matrices[i].bias = GK_VIEW(&call, biases[i], "bias", GK_COMPUTE | GK_OPTIONAL, p.matrices[i].n).data;
    }
    const int32_t width = gk_output_width(&p);
    p.out = GK_VIEW(&call, out, "out", (gk_output_dtype(&p) == GK_F32 ? GK_FLOAT32 : GK_COMPUTE) | GK_WRITTEN, p.rows,
                    width)
                .data;
    if (gk_call_open(&call, queue) && p.rows > 0) {
        gk_check_dtype(&call);
        read_tiling(&call, &p, tiling);
        read_fusion(&call, &p, fusion);
        size_t bytes = call.ctx.backend->linear_scratch(p.rows, p.k, kind == GK_LINEAR_SWIGLU ? width : 0);
        p.scratch = gk_bytes_of(&call, scratch, "scratch", bytes);
        GK_RUN(&call, call.ctx.backend->linear(&call.ctx, &p));
    }
    return gk_call_end(&call, Py_NewRef(Py_None));
}

static PyObject *tilings(PyObject *module, PyObject *args) {
    PyObject *x, *queue, *weights[3];
    int kind;
    if (!PyArg_ParseTuple(args, "O(OOO)iO:tilings", &x, &weights[0], &weights[1], &weights[2], &kind, &queue))
        return NULL;
    gk_call call = gk_call_begin(module);
    gk_linear_params p = product_of(&call, x, weights, kind);
    gk_tiling all[1 + GK_MOST_TILINGS];
    int32_t count = 0;
    if (gk_call_open(&call, queue) && p.rows > 0 && call.ctx.backend->tilings) {
        all[0] = call.ctx.backend->default_tiling(&call.ctx, &p);
        count = 1 + call.ctx.backend->tilings(&call.ctx, &p, all + 1);
    }
    PyObject *list = call.failed ? NULL : PyList_New(count);
    for (int32_t i = 0; list && i < count; i++) {
        PyObject *item =
            Py_BuildValue("(iiiii)", all[i].route, all[i].rows, all[i].columns, all[i].splits, all[i].stages);
        if (!item || PyList_SetItem(list, i, item) < 0) Py_CLEAR(list);
    }
    return gk_call_end(&call, list);
}

static PyObject *row_bucket(PyObject *Py_UNUSED(module), PyObject *args) {
    int rows;
    return PyArg_ParseTuple(args, "i:row_bucket", &rows) ? PyLong_FromLongLong(gk_row_bucket(rows)) : NULL;
}

static PyMethodDef functions[] = {
    {"linear", linear, METH_VARARGS,
     "linear(out, x, weights, biases, kind, scratch, queue, tiling=None, fusion=None, /)\n--\n\n"
     "The engine's matrix product."},
    {"tilings", tilings, METH_VARARGS,
     "tilings(x, weights, kind, queue, /)\n--\n\nThe default tiling of a product, then those worth trying."},
    {"row_bucket", row_bucket, METH_VARARGS,
     "row_bucket(rows, /)\n--\n\nThe rows of the graph that decodes this many."},
    {0},
};

int gk_add_linear(PyObject *module) {
    if (PyModule_AddIntConstant(module, "TILING_EDITION", GK_TILING_EDITION) < 0) return -1;
    return PyModule_AddFunctions(module, functions);
}
