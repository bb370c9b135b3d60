#include "weights.h"

#include "quantised.h"

static gk_matrix dense_matrix(gk_call *call, PyObject *weight, const char *name, int64_t n, int64_t k) {
    const gk_view view = GK_VIEW(call, weight, name, GK_COMPUTE, n, k);
    if (!view.data) gk_call_fail(call, PyExc_ValueError, "%s%s is empty", call->prefix, name);
    return (gk_matrix){.weight = view.data, .n = (int32_t)view.shape[0]};
}

/* `triple` is (weight, bias, adapter). `n` may be GK_ANY. */
static gk_matrix matrix_of(gk_call *call, PyObject *triple, const char *name, int64_t n, const gk_projection *in) {
    PyObject *weight, *bias, *adapter;
    call->failed |= !triple;
    if (!GK_UNPACK(call, triple, "(OOO)", &weight, &bias, &adapter)) return (gk_matrix){0};
    gk_matrix matrix = (PyTuple_Check(weight) ? gk_read_quantised : dense_matrix)(call, weight, name, n, in->k);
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
    if (!GK_UNPACK(call, pair, "(O!O)", &PyTuple_Type, &matrices, &lowering)) return p;
    gk_view view = GK_VIEW(call, lowering, "lora_A", GK_COMPUTE | GK_OPTIONAL, GK_ANY, k);
    if (view.shape[0] % 8 != 0) gk_call_fail(call, PyExc_ValueError, "%slora_A is not padded", call->prefix);
    p.lowering = (gk_matrix){.weight = view.data, .n = (int32_t)view.shape[0]};
    m->max_rank = (int32_t)gk_max(m->max_rank, p.lowering.n);
    for (; !call->failed && shapes[p.count].name; p.count++) {
        int64_t n = shapes[p.count].n == GK_ANY && p.count > 0 ? p.matrices[0].n : shapes[p.count].n;
        p.matrices[p.count] = matrix_of(call, PyTuple_GetItem(matrices, p.count), shapes[p.count].name, n, &p);
    }
    if (gk_is_quantised(&p)) m->max_expanded = gk_max(m->max_expanded, (int64_t)gk_outputs(&p) * k);
    return p;
}

static float scale_of(gk_call *call, float scale, const char *name) {
    const gk_module_state *state = PyModule_GetState(call->module);
    if (!(scale >= 1e-6F && scale <= 1e6F))
        gk_call_fail(call, state->unsupported_error, "%s%s is not between 1e-6 and 1e6", call->prefix, name);
    return scale;
}

/* `triple` is (gain, eps, whether the gain counts from one), or None. */
static gk_norm norm_of(gk_call *call, PyObject *triple, const char *name, int64_t width) {
    PyObject *gain;
    gk_norm norm = {0};
    int from_one;
    if (triple == Py_None || !GK_UNPACK(call, triple, "(Ofp)", &gain, &norm.eps, &from_one)) return norm;
    norm.gain = GK_GAIN(call, gain, name, 0, width), norm.gain.from_one = from_one;
    return norm;
}

/* `out` takes `mixed` values, or with GK_ANY as many as the first matrix of `in` gives. With no `ins` it has neither.
 */
static gk_block block_of(gk_call *call, PyObject *tuple, gk_model *m, const expected *ins, const char *out_name,
                         int64_t mixed) {
    PyObject *norm, *in, *out, *after;
    gk_block block = {0};
    if (!GK_UNPACK(call, tuple, "(OOOfO)", &norm, &in, &out, &block.residual_scale, &after)) return block;
    block.norm = norm_of(call, norm, "norm", m->width);
    block.after = norm_of(call, after, "norm of the output", m->width);
    block.residual_scale = scale_of(call, block.residual_scale, "residual scale");
    if (!ins) return block;
    block.in = projection_of(call, in, m, m->width, ins);
    block.out = projection_of(call, out, m, mixed == GK_ANY ? block.in.matrices[0].n : (int32_t)mixed,
                              (expected[]){{out_name, m->width}, {0}});
    return block;
}

static void refuse(gk_call *call, const char *fault) {
    const gk_module_state *state = PyModule_GetState(call->module);
    gk_call_fail(call, state->unsupported_error, "%s%s, which is not supported", call->prefix, fault);
}

/* Gives layer `index` room in the cache, or finds the layer whose keys it borrows. */
static size_t cache_of(gk_call *call, gk_model *m, const gk_attention *a, int32_t index) {
    if (!a->borrows) {
        m->kv_layers++, m->page_bytes += gk_page_bytes(m, a->slides);
        return m->page_bytes - gk_page_bytes(m, a->slides);
    }
    while (index-- > 0) {
        const gk_layer *lender = &m->layers[index];
        if (gk_holds_keys(lender) && lender->attention.slides == a->slides) return lender->attention.cache_at;
    }
    refuse(call, "keys come from no layer before it");
    return 0;
}

/* The first layer of a kind sets the heads, and the others must match. */
static gk_attention attention_of(gk_call *call, PyObject *tuple, gk_model *m, gk_block *mixer) {
    PyObject *block, *q_norm, *k_norm, *inv_freq;
    gk_attention a = {0};
    int q_heads, kv_heads, head_dim, window, gated, norms_v, borrows;
    if (!GK_UNPACK(call, tuple, "(OiiifOOOfippp)", &block, &q_heads, &kv_heads, &head_dim, &a.scale, &q_norm, &k_norm,
                   &inv_freq, &a.rope_scale, &window, &gated, &norms_v, &borrows)) {
        return a;
    }
    if (q_heads < 1 || kv_heads < 1 || head_dim < 2) gk_call_fail(call, PyExc_ValueError, "model: it has no heads");
    a.slides = window > 0, a.gated = gated, a.norms_v = norms_v, a.borrows = borrows;
    gk_head_shape *kind = &m->heads[a.slides];
    if (kind->head_dim == 0) *kind = (gk_head_shape){q_heads, kv_heads, head_dim};
    if (q_heads != kind->q_heads || kv_heads != kind->kv_heads || head_dim != kind->head_dim)
        refuse(call, "heads are not those of the layers before it");
    if (m->window == 0 && a.slides) m->window = window;
    if (a.slides && window != m->window) refuse(call, "sliding window is not that of the layers before it");
    const int64_t q_width = (int64_t)q_heads * head_dim, kv_width = (int64_t)kv_heads * head_dim;
    const expected ins[] = {{"query matrix", q_width << a.gated},
                            {borrows ? NULL : "key matrix", kv_width},
                            {"value matrix", kv_width},
                            {0}};
    *mixer = block_of(call, block, m, ins, "output matrix", q_width);
    const gk_norm q = norm_of(call, q_norm, "query norm", head_dim), k = norm_of(call, k_norm, "key norm", head_dim);
    a.q_gain = q.gain, a.k_gain = k.gain, a.head_eps = q.gain.data ? q.eps : k.eps;
    gk_heads heads = {.head_dim = head_dim};
    gk_read_rotation(call, &heads, inv_freq, "RoPE table");
    a.inv_freq = heads.inv_freq, a.rotated = heads.rotated;
    return a;
}

static gk_delta_weights delta_of(gk_call *call, PyObject *tuple, gk_model *m, gk_block *mixer) {
    PyObject *block, *taps, *log_rate, *step_bias, *norm;
    gk_delta_weights w = {0};
    int keys, values, dim;
    if (!GK_UNPACK(call, tuple, "(OiiiOOOO!)", &block, &keys, &values, &dim, &taps, &log_rate, &step_bias,
                   &PyTuple_Type, &norm))
        return w;
    if (keys < 1 || values < keys || values % keys != 0 || dim < 1 || dim > GK_MAX_HEAD_DIM)
        refuse(call, "gated delta heads have an odd shape");
    if (m->state_dim == 0) m->key_heads = keys, m->value_heads = values, m->state_dim = dim;
    if (keys != m->key_heads || values != m->value_heads || dim != m->state_dim)
        refuse(call, "heads are not those of the layers before it");
    const int64_t mixed = (int64_t)values * dim, channels = 2 * (int64_t)keys * dim + mixed;
    const expected ins[] = {
        {"matrix of q, k and v", channels}, {"matrix of z", mixed}, {"matrices of b and a", 2 * (int64_t)values}, {0}};
    *mixer = block_of(call, block, m, ins, "output matrix", mixed);
    w.taps = gk_values_in(GK_VIEW(call, taps, "convolution", GK_COMPUTE | GK_OR_FLOAT32, channels, 1, GK_TAPS));
    w.log_rate = GK_GAIN(call, log_rate, "rate of decay", 0, values);
    w.step_bias = GK_GAIN(call, step_bias, "bias of decay", 0, values);
    const gk_norm gated = norm_of(call, norm, "gated norm", dim);
    w.gain = gated.gain, w.eps = gated.eps;
    return w;
}

/* `triple` is (weights, lowering, adapter), for matrices [n, k]. */
static gk_stacked stacked_of(gk_call *call, PyObject *triple, gk_model *m, int64_t count, int64_t n, int64_t k) {
    PyObject *weights, *lowering, *adapter;
    if (!GK_UNPACK(call, triple, "(OOO)", &weights, &lowering, &adapter)) return (gk_stacked){0};
    const gk_view low = GK_VIEW(call, lowering, "experts' lora_A", GK_COMPUTE | GK_OPTIONAL, count, GK_ANY, k);
    gk_stacked s = {.weights = GK_VIEW(call, weights, "experts", GK_COMPUTE, count, n, k).data,
                    .lowering = low.data,
                    .rank = (int32_t)low.shape[1]};
    if (s.rank % 8 != 0) gk_call_fail(call, PyExc_ValueError, "%slora_A is not padded", call->prefix);
    if (s.rank > 0) s.adapter = GK_VIEW(call, adapter, "experts' lora_B", GK_COMPUTE, count, n, s.rank).data;
    m->max_rank = (int32_t)gk_max(m->max_rank, s.rank);
    return s;
}

static gk_experts experts_of(gk_call *call, PyObject *tuple, gk_model *m) {
    PyObject *router, *in, *out;
    gk_experts e = {0};
    int normalises, shares;
    if (tuple == Py_None ||
        !GK_UNPACK(call, tuple, "(OOOiiipp)", &router, &in, &out, &e.count, &e.top_k, &e.width, &normalises, &shares))
        return e;
    if (e.width < 1 || e.top_k < 1 || e.top_k > gk_min(e.count, GK_MOST_CHOICES) || e.count > GK_MOST_EXPERTS)
        refuse(call, "router has over 512 experts, or chooses none or over 32");
    if (m->sparse_layers > 0 && e.top_k != m->top_k)
        refuse(call, "router chooses more or fewer experts than those before it");
    e.router = projection_of(call, router, m, m->width,
                             (expected[]){{"router", e.count}, {shares ? "gate of the shared expert" : NULL, 1}, {0}});
    e.in = stacked_of(call, in, m, e.count, 2 * (int64_t)e.width, m->width),
    e.out = stacked_of(call, out, m, e.count, m->width, e.width);
    e.normalises = normalises, e.first_choice = gk_choices(m);
    m->sparse_layers++, m->top_k = e.top_k;
    m->max_experts = (int32_t)gk_max(m->max_experts, e.count),
    m->max_expert_width = (int32_t)gk_max(m->max_expert_width, e.width);
    return e;
}

static gk_layer layer_of(gk_call *call, PyObject *tuple, gk_model *m, int32_t index) {
    PyObject *mixer, *mlp, *token_gate, *experts;
    int gelu, recurrent;
    gk_layer layer = {0};
    if (!GK_UNPACK(call, tuple, "(OOppOfO)", &mixer, &mlp, &gelu, &recurrent, &token_gate, &layer.output_scale,
                   &experts))
        return layer;
    layer.activation = gelu ? GK_GELU : GK_SILU;
    layer.recurrent = recurrent, layer.place = index - m->kv_layers;
    if (recurrent) {
        layer.delta = delta_of(call, mixer, m, &layer.mixer);
    } else {
        layer.attention = attention_of(call, mixer, m, &layer.mixer);
        layer.attention.cache_at = cache_of(call, m, &layer.attention, index);
    }
    if (!layer.attention.borrows && m->storing_layers++ < index)
        refuse(call, "keys come after a layer that borrows its own");
    if (m->layer_inputs.projection.count > 0) {
        layer.token_gate = block_of(call, token_gate, m, (expected[]){{"gate on its input", GK_ANY}, {0}},
                                    "projection of its input", GK_ANY);
    }
    layer.experts = experts_of(call, experts, m);
    const expected ins[] = {{"gate matrix", GK_ANY}, {"up matrix", GK_ANY}, {0}};
    layer.mlp = block_of(call, mlp, m, layer.experts.router.count == 1 ? NULL : ins, "down matrix", GK_ANY);
    if (layer.experts.count > 0 && layer.mlp.after.gain.data) refuse(call, "experts have a norm after them");
    m->max_mixer_width = (int32_t)gk_max(m->max_mixer_width, gk_outputs(&layer.mixer.in));
    m->max_mixed = (int32_t)gk_max(m->max_mixed, gk_max(layer.mixer.out.k, layer.token_gate.out.k));
    m->max_mlp_width = (int32_t)gk_max(m->max_mlp_width, layer.mlp.out.k);
    return layer;
}

/* `tuple` may be None. Returns the width of one layer's. */
static int32_t read_layer_inputs(gk_call *call, PyObject *tuple, gk_model *m) {
    PyObject *projection, *table, *norm;
    gk_layer_inputs *in = &m->layer_inputs;
    int width;
    if (tuple == Py_None || !GK_UNPACK(call, tuple, "(OOO!iff)", &projection, &table, &PyTuple_Type, &norm, &width,
                                       &in->scale, &in->table_scale))
        return 0;
    const int64_t all = (int64_t)m->layer_count * width;
    in->projection =
        projection_of(call, projection, m, m->width, (expected[]){{"projection for the layers", all}, {0}});
    in->table =
        gk_values_in(GK_VIEW(call, table, "embedding for the layers", GK_COMPUTE | GK_OR_FLOAT32, m->vocab, all));
    in->norm = norm_of(call, norm, "norm for the layers", width);
    return width;
}

void gk_read_model(gk_call *call, PyObject *weights, gk_model *m) {
    PyObject *embedding, *tensors, *final_norm, *head, *layer_inputs, *like;
    if (!GK_UNPACK(call, weights, "(OfO!O!OffOO)", &embedding, &m->embedding_scale, &PyTuple_Type, &tensors,
                   &PyTuple_Type, &final_norm, &head, &m->logit_scale, &m->logit_cap, &layer_inputs, &like)) {
        return;
    }
    m->layer_count = (int32_t)PyTuple_Size(tensors);
    if (m->layer_count < 1) {
        gk_call_fail(call, PyExc_ValueError, "model: it has no layers");
        return;
    }
    call->prefix = "model: the ";
    (void)GK_VIEW(call, like, "matrices", GK_COMPUTE, GK_ANY);
    gk_view view = GK_VIEW(call, embedding, "embedding", GK_COMPUTE | GK_OR_FLOAT32, GK_ANY, GK_ANY);
    m->embedding = gk_values_in(view), m->vocab = (int32_t)view.shape[0], m->width = (int32_t)view.shape[1];
    m->final_norm = norm_of(call, final_norm, "final norm", m->width);
    m->head = projection_of(call, head, m, m->width, (expected[]){{"head", m->vocab}, {0}});
    m->logit_scale = scale_of(call, m->logit_scale, "scale of the logits");
    if (m->logit_cap != 0) (void)scale_of(call, m->logit_cap, "cap on the logits");
    const int32_t input_width = read_layer_inputs(call, layer_inputs, m);
    m->dtype = call->dtype;

    gk_layer *layers = calloc((size_t)m->layer_count, sizeof *layers);
    m->layers = layers;
    if (!layers) gk_call_fail(call, PyExc_MemoryError, "out of host memory");
    char prefix[48];
    call->prefix = prefix;
    for (int32_t i = 0; layers && !call->failed && i < m->layer_count; i++) {
        (void)snprintf(prefix, sizeof prefix, "model: layer %d's ", i);
        layers[i] = layer_of(call, PyTuple_GetItem(tensors, i), m, i);
        if (layers[i].token_gate.out.k != input_width) refuse(call, "gate does not fit its input");
    }
    call->prefix = "model: ";
    if (m->kv_layers == 0) refuse(call, "none of its layers attends");
    for (int kind = 0; kind < 2; kind++) {
        if (m->heads[kind].head_dim == 0) m->heads[kind] = m->heads[!kind];
    }
    if (m->state_dim > 0 && gk_heads_differ(m)) refuse(call, "its layers of attention differ beside recurrent ones");
    if (gk_page_bytes(m, false) < (size_t)m->state_dim * sizeof(float))
        refuse(call, "its heads of attention are too small");
    call->prefix = "";
}
