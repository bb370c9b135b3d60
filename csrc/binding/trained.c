#include "trained.h"

#include "engine/training/projection.h"
#include "quantised.h"

typedef struct {
    gk_call *call;
    PyObject *tensors, *gradients;
    uint32_t next_stream;
} reader;

/* A vector if `columns` is 0. A size that is GK_ANY is filled in. */
static gk_parameter parameter_of(const reader *r, int place, const char *name, int32_t *rows, int32_t columns) {
    gk_call *call = r->call;
    if (call->failed || place < 0) return (gk_parameter){0};
    PyObject *tensor = PyTuple_GetItem(r->tensors, place);
    PyObject *gradient = !tensor || r->gradients == Py_None ? Py_None : PyTuple_GetItem(r->gradients, place);
    call->failed = !tensor || !gradient;
    const int axes = columns ? 2 : 1;
    const gk_view view = gk_view_of(call, tensor, name, GK_COMPUTE | GK_OR_FLOAT32, axes, (int64_t[]){*rows, columns});
    if (!view.data) gk_call_fail(call, PyExc_ValueError, "%s%s is empty", call->prefix, name);
    *rows = (int32_t)view.shape[0];
    const int flags = GK_COMPUTE | GK_OR_FLOAT32 | GK_WRITTEN | GK_OPTIONAL;
    const gk_view sums = gk_view_of(call, gradient, name, flags, axes, view.shape);
    if (sums.data && sums.is_float32 != view.is_float32)
        gk_call_fail(call, PyExc_TypeError, "%s%s and its gradient differ in dtype", call->prefix, name);
    return (gk_parameter){gk_values_in(view), sums.data};
}

static void require(gk_call *call, bool holds, const char *name, const char *fault) {
    if (!holds) gk_call_fail(call, PyExc_ValueError, "%s%s %s", call->prefix, name, fault);
}

/* `tuple` is (a, b, scale, dropout). */
static void read_adapter(const reader *r, gk_trained_projection *p, PyObject *tuple, int32_t n) {
    int first, second;
    gk_adapter a = {.first = p->n, .n = n, .rank = GK_ANY, .column = p->rank};
    require(r->call, p->adapter_count < GK_MOST_ADAPTERS, p->name, "has too many adapters");
    if (!GK_UNPACK(r->call, tuple, "(iiff)", &first, &second, &a.scale, &a.dropout)) return;
    require(r->call, first >= 0 && second >= 0 && a.dropout >= 0 && a.dropout <= 1, p->name, "has a bad adapter");
    a.a = parameter_of(r, first, "lora_A", &a.rank, p->k);
    a.b = parameter_of(r, second, "lora_B", &a.n, a.rank);
    p->adapters[p->adapter_count++] = a;
    p->rank += (int32_t)gk_round_up(a.rank, GK_WIDTH_STEP);
}

/* `weight` is a place, or a quantised matrix. */
static void read_weight(const reader *r, gk_trained_matrix *m, PyObject *weight, const char *name, int32_t k) {
    int place;
    if (PyTuple_Check(weight)) {
        const gk_matrix read = gk_read_quantised(r->call, weight, name, GK_ANY, k);
        m->weight.values.data = read.weight, m->n = read.n, m->quantised = read.quantised;
    } else if (GK_UNPACK(r->call, weight, "i", &place)) {
        require(r->call, place >= 0, name, "has no weight");
        m->n = GK_ANY;
        m->weight = parameter_of(r, place, name, &m->n, k);
    }
}

/* Each of `matrices` is (weight, bias, adapters). */
static void read_projection(reader *r, gk_trained_projection *p, PyObject *matrices, const char *name, int32_t k) {
    gk_call *call = r->call;
    if (call->failed) return;
    *p = (gk_trained_projection){.name = name, .k = k, .stream = r->next_stream};
    r->next_stream += GK_MOST_ADAPTERS;
    const Py_ssize_t count = PyTuple_Size(matrices);
    require(call, count >= 1 && count <= 3 && k > 0, name, "must have one to three matrices");
    for (; !call->failed && p->count < count; p->count++) {
        gk_trained_matrix *m = &p->matrices[p->count];
        PyObject *weight, *adapters;
        int bias;
        if (!GK_UNPACK(call, PyTuple_GetItem(matrices, p->count), "(OiO!)", &weight, &bias, &PyTuple_Type, &adapters))
            return;
        read_weight(r, m, weight, name, k);
        m->bias = parameter_of(r, bias, "bias", &m->n, 0);
        require(call, call->ctx.backend == gk_cpu_backend() || (m->n | k) % GK_WIDTH_STEP == 0, name,
                "has a size that is no multiple of 8");
        for (Py_ssize_t i = 0; !call->failed && i < PyTuple_Size(adapters); i++)
            read_adapter(r, p, PyTuple_GetItem(adapters, i), m->n);
        p->n += m->n;
    }
    for (int32_t i = 0; call->dtype != GK_F32 && gk_expanded_weights(p) > 0 && i < p->count; i++)
        require(call, !p->matrices[i].weight.values.wide, name, "has both quantised and fp32 weights");
}

/* `tuple` is (gain, eps, whether the gain counts from one), or None. */
static gk_parameter read_norm(const reader *r, PyObject *tuple, const char *name, int32_t width, float *eps) {
    int place, from_one;
    if (tuple == Py_None || !GK_UNPACK(r->call, tuple, "(ifp)", &place, eps, &from_one)) return (gk_parameter){0};
    require(r->call, place >= 0, name, "has no gain");
    gk_parameter gain = parameter_of(r, place, name, &width, 0);
    gain.values.from_one = from_one;
    return gain;
}

/* `tuple` is (norm, in, out, residual scale, norm of the output). `out` takes `mixed` values, or with 0, half of what
 * `in` gives. */
static void read_block(reader *r, gk_trained_block *b, PyObject *tuple, const char *in_name, const char *out_name,
                       int32_t width, int32_t mixed) {
    PyObject *norm, *in, *out, *after;
    if (!GK_UNPACK(r->call, tuple, "(O!O!O!fO)", &PyTuple_Type, &norm, &PyTuple_Type, &in, &PyTuple_Type, &out,
                   &b->residual_scale, &after)) {
        return;
    }
    b->gain = read_norm(r, norm, "norm", width, &b->eps);
    b->after = read_norm(r, after, "norm of the output", width, &b->after_eps);
    require(r->call, after == Py_None || b->residual_scale == 1, out_name, "has both a norm and a scale");
    read_projection(r, &b->in, in, in_name, width);
    read_projection(r, &b->out, out, out_name, mixed ? mixed : b->in.n / 2);
    require(r->call, b->out.n == width, out_name, "does not give the hidden size");
}

static void read_attention(reader *r, gk_trained_layer *layer, PyObject *tuple, int32_t width) {
    gk_call *call = r->call;
    PyObject *block, *q_norm, *k_norm, *inv_freq;
    gk_heads *h = &layer->heads;
    int gated;
    if (!GK_UNPACK(call, tuple, "(OiiifOOOfp)", &block, &h->q_heads, &h->kv_heads, &h->head_dim, &layer->scale, &q_norm,
                   &k_norm, &inv_freq, &h->rope_scale, &gated)) {
        return;
    }
    gk_check_heads(call, h->q_heads, h->kv_heads, h->head_dim);
    if (call->failed) return;
    h->q_step = h->head_dim << gated;
    read_block(r, &layer->attention, block, "qkv", "o", width, h->q_heads * h->head_dim);
    require(call, layer->attention.in.n == h->q_heads * h->q_step + 2 * h->kv_heads * h->head_dim, "qkv",
            "does not fit its heads");
    require(call, (q_norm == Py_None) == (k_norm == Py_None), "query and key", "must both have a norm, or neither");
    layer->q_gain = read_norm(r, q_norm, "query norm", h->head_dim, &h->eps);
    layer->k_gain = read_norm(r, k_norm, "key norm", h->head_dim, &h->eps);
    h->q_gain = layer->q_gain.values, h->k_gain = layer->k_gain.values, h->dtype = call->dtype;
    gk_read_rotation(call, h, inv_freq, "RoPE table");
}

void gk_read_trained_layer(gk_call *call, gk_trained_layer *layer, int32_t width, PyObject *description,
                           PyObject *tensors, PyObject *gradients) {
    PyObject *attention, *mlp;
    int index, gelu, keeps_mixed;
    if (!GK_UNPACK(call, description, "(iOOpp)", &index, &attention, &mlp, &gelu, &keeps_mixed)) return;
    char prefix[48];
    (void)snprintf(prefix, sizeof prefix, "model: layer %d's ", index);
    call->prefix = prefix;
    reader r = {call, tensors, gradients, (uint32_t)index * 4 * GK_MOST_ADAPTERS};
    if (attention != Py_None) read_attention(&r, layer, attention, width);
    if (mlp != Py_None || attention == Py_None) read_block(&r, &layer->mlp, mlp, "gate_up", "down", width, 0);
    require(call, layer->mlp.in.n == 2 * layer->mlp.out.k, "gate_up", "has an odd number of rows");
    layer->activation = gelu ? GK_GELU : GK_SILU, layer->keeps_mixed = keeps_mixed;
    call->prefix = "";
}
