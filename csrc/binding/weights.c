#include "weights.h"

/* `triple` is (weight, bias, adapter). `n` may be GK_ANY. */
static gk_matrix matrix_of(gk_call *call, PyObject *triple, const char *name, int64_t n, const gk_projection *in) {
    PyObject *weight, *bias, *adapter;
    if (call->failed || !triple || !PyArg_Parse(triple, "(OOO)", &weight, &bias, &adapter)) {
        call->failed = true;
        return (gk_matrix){0};
    }
    gk_view view = GK_VIEW(call, weight, name, GK_COMPUTE, n, in->k);
    if (!view.data) gk_call_fail(call, PyExc_ValueError, "%s%s is empty", call->prefix, name);
    gk_matrix matrix = {.weight = view.data, .n = (int32_t)view.shape[0]};
    matrix.bias = GK_VIEW(call, bias, name, GK_COMPUTE | GK_OPTIONAL, matrix.n).data;
    if (in->lowering.n > 0) matrix.adapter = GK_VIEW(call, adapter, name, GK_COMPUTE, matrix.n, in->lowering.n).data;
    return matrix;
}

typedef struct {
    const char *name;
    int64_t n; /* GK_ANY takes the first matrix's */
} expected;

/* `pair` is (matrices, lowering). `shapes` ends with a NULL name. */
static gk_projection projection_of(gk_call *call, PyObject *pair, gk_model *m, int32_t k, const expected *shapes) {
    PyObject *matrices, *lowering;
    gk_projection p = {.k = k};
    if (call->failed || !PyArg_Parse(pair, "(O!O)", &PyTuple_Type, &matrices, &lowering)) {
        call->failed = true;
        return p;
    }
    gk_view view = GK_VIEW(call, lowering, "lora_A", GK_COMPUTE | GK_OPTIONAL, GK_ANY, k);
    if (view.shape[0] % 8 != 0) gk_call_fail(call, PyExc_ValueError, "%slora_A is not padded", call->prefix);
    p.lowering = (gk_matrix){.weight = view.data, .n = (int32_t)view.shape[0]};
    m->max_rank = (int32_t)gk_max(m->max_rank, p.lowering.n);
    for (; !call->failed && shapes[p.count].name; p.count++) {
        int64_t n = shapes[p.count].n == GK_ANY && p.count > 0 ? p.matrices[0].n : shapes[p.count].n;
        p.matrices[p.count] = matrix_of(call, PyTuple_GetItem(matrices, p.count), shapes[p.count].name, n, &p);
    }
    return p;
}

/* The first layer sets the MLP's width, and the others must match. */
static gk_layer read_layer(gk_call *call, PyObject *tensors, gk_model *m, bool first) {
    PyObject *attention_gain, *qkv, *q_gain, *k_gain, *o, *mlp_gain, *gate_up, *down;
    int rope;
    if (!PyArg_ParseTuple(tensors, "OOOOpOOOO", &attention_gain, &qkv, &q_gain, &k_gain, &rope, &o, &mlp_gain, &gate_up,
                          &down)) {
        call->failed = true;
        return (gk_layer){0};
    }
    int64_t q_width = (int64_t)m->q_heads * m->head_dim, kv_width = (int64_t)m->kv_heads * m->head_dim;
    gk_layer layer = {.rope = rope};
    layer.attention_gain = GK_GAIN(call, attention_gain, "input_layernorm", 0, m->width);
    layer.qkv = projection_of(call, qkv, m, m->width,
                              (expected[]){{"q_proj", q_width}, {"k_proj", kv_width}, {"v_proj", kv_width}, {0}});
    layer.q_gain = GK_GAIN(call, q_gain, "q_norm", GK_OPTIONAL, m->head_dim);
    layer.k_gain = GK_GAIN(call, k_gain, "k_norm", GK_OPTIONAL, m->head_dim);
    layer.o = projection_of(call, o, m, (int32_t)q_width, (expected[]){{"o_proj", m->width}, {0}});
    layer.mlp_gain = GK_GAIN(call, mlp_gain, "post_attention_layernorm", 0, m->width);
    layer.gate_up = projection_of(call, gate_up, m, m->width,
                                  (expected[]){{"gate_proj", first ? GK_ANY : m->mlp_width}, {"up_proj", GK_ANY}, {0}});
    m->mlp_width = layer.gate_up.matrices[0].n;
    layer.down = projection_of(call, down, m, m->mlp_width, (expected[]){{"down_proj", m->width}, {0}});
    return layer;
}

void gk_read_model(gk_call *call, PyObject *weights, gk_model *m) {
    PyObject *embedding, *tensors, *final_gain, *head, *inv_freq;
    if (call->failed ||
        !PyArg_ParseTuple(weights, "OO!OOOiiifff", &embedding, &PyTuple_Type, &tensors, &final_gain, &head, &inv_freq,
                          &m->q_heads, &m->kv_heads, &m->head_dim, &m->eps, &m->rope_scale, &m->attention_scale)) {
        call->failed = true;
        return;
    }
    m->layer_count = (int32_t)PyTuple_Size(tensors);
    if (m->layer_count < 1 || m->q_heads < 1 || m->kv_heads < 1 || m->head_dim < 2) {
        gk_call_fail(call, PyExc_ValueError, "model: it has no layers or no heads");
        return;
    }
    call->prefix = "model: ";
    gk_view view = GK_VIEW(call, embedding, "embed_tokens", GK_COMPUTE | GK_OR_FLOAT32, GK_ANY, GK_ANY);
    m->embedding = gk_values_in(view), m->vocab = (int32_t)view.shape[0], m->width = (int32_t)view.shape[1];
    m->final_gain = GK_GAIN(call, final_gain, "norm", 0, m->width);
    m->head = projection_of(call, head, m, m->width, (expected[]){{"lm_head", m->vocab}, {0}});
    m->dtype = call->dtype;
    m->inv_freq = GK_VIEW(call, inv_freq, "rotary_emb.inv_freq", GK_FLOAT32, m->head_dim / 2).data;

    gk_layer *layers = calloc((size_t)m->layer_count, sizeof *layers);
    m->layers = layers;
    if (!layers) gk_call_fail(call, PyExc_MemoryError, "out of host memory");
    char prefix[48];
    call->prefix = prefix;
    for (int32_t i = 0; layers && !call->failed && i < m->layer_count; i++) {
        (void)snprintf(prefix, sizeof prefix, "model: layer %d's ", i);
        layers[i] = read_layer(call, PyTuple_GetItem(tensors, i), m, i == 0);
    }
    call->prefix = "";
}
