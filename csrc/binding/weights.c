#include "weights.h"

/* `pair` is (weight, bias or None). `n` may be GK_ANY. */
static gk_matrix matrix_of(gk_call *call, PyObject *pair, const char *name, int64_t n, int64_t k) {
    PyObject *weight, *bias;
    if (call->failed || !PyArg_ParseTuple(pair, "OO", &weight, &bias)) {
        call->failed = true;
        return (gk_matrix){0};
    }
    gk_view view = GK_VIEW(call, weight, name, GK_COMPUTE, n, k);
    if (!view.data) gk_call_fail(call, PyExc_ValueError, "%s%s is empty", call->prefix, name);
    return (gk_matrix){view.data, GK_VIEW(call, bias, name, GK_COMPUTE | GK_OPTIONAL, view.shape[0]).data,
                       (int32_t)view.shape[0]};
}

/* The first layer sets the model's sizes, and the others must match. */
static gk_layer read_layer(gk_call *call, PyObject *tensors, gk_model *m, bool first) {
    PyObject *attention_gain, *q, *k, *v, *q_gain, *k_gain, *o, *mlp_gain, *gate, *up, *down;
    int rope;
    if (!PyArg_ParseTuple(tensors, "OOOOOOpOOOOO", &attention_gain, &q, &k, &v, &q_gain, &k_gain, &rope, &o, &mlp_gain,
                          &gate, &up, &down)) {
        call->failed = true;
        return (gk_layer){0};
    }
    int64_t q_width = (int64_t)m->q_heads * m->head_dim, kv_width = (int64_t)m->kv_heads * m->head_dim;
    gk_layer layer = {.rope = rope};
    layer.attention_gain = GK_VIEW(call, attention_gain, "input_layernorm", GK_COMPUTE, m->width).data;
    layer.q = matrix_of(call, q, "q_proj", q_width, m->width);
    layer.k = matrix_of(call, k, "k_proj", kv_width, m->width);
    layer.v = matrix_of(call, v, "v_proj", kv_width, m->width);
    layer.q_gain = GK_VIEW(call, q_gain, "q_norm", GK_COMPUTE | GK_OPTIONAL, m->head_dim).data;
    layer.k_gain = GK_VIEW(call, k_gain, "k_norm", GK_COMPUTE | GK_OPTIONAL, m->head_dim).data;
    layer.o = matrix_of(call, o, "o_proj", m->width, q_width);
    layer.mlp_gain = GK_VIEW(call, mlp_gain, "post_attention_layernorm", GK_COMPUTE, m->width).data;
    layer.gate = matrix_of(call, gate, "gate_proj", first ? GK_ANY : m->mlp_width, m->width);
    m->mlp_width = layer.gate.n;
    layer.up = matrix_of(call, up, "up_proj", m->mlp_width, m->width);
    layer.down = matrix_of(call, down, "down_proj", m->width, m->mlp_width);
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
    gk_view view = GK_VIEW(call, embedding, "embed_tokens", GK_COMPUTE, GK_ANY, GK_ANY);
    m->embedding = view.data, m->vocab = (int32_t)view.shape[0], m->width = (int32_t)view.shape[1];
    m->dtype = call->dtype;
    m->final_gain = GK_VIEW(call, final_gain, "norm", GK_COMPUTE, m->width).data;
    m->head = matrix_of(call, head, "lm_head", m->vocab, m->width);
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
