#include "projection.h"
#include "product.h"

/* NOLINTBEGIN(bugprone-macro-parentheses): the first argument names a variable */
#define EACH_MATRIX(m, p) for (const gk_trained_matrix *m = (p)->matrices; m < (p)->matrices + (p)->count; m++)
#define EACH_ADAPTER(a, p) for (const gk_adapter *a = (p)->adapters; a < (p)->adapters + (p)->adapter_count; a++)
/* NOLINTEND(bugprone-macro-parentheses) */

static int32_t padded(const gk_adapter *a) { return (int32_t)gk_round_up(a->rank, GK_WIDTH_STEP); }

static gk_array values_of(gk_parameter parameter, int64_t columns) {
    return gk_dense(parameter.values.data, columns, parameter.values.wide);
}

static bool is_staged(const gk_pass *pass, const gk_trained_projection *p) {
    bool wide = false;
    EACH_MATRIX(m, p) wide |= m->weight.values.wide;
    return wide && pass->dtype != GK_F32;
}

static bool has_bias(const gk_trained_projection *p) {
    bool found = false;
    EACH_MATRIX(m, p) found |= m->bias.values.data != NULL;
    return found;
}

bool gk_has_dropout(const gk_trained_projection *p) {
    bool found = false;
    EACH_ADAPTER(a, p) found |= a->dropout > 0;
    return found;
}

int64_t gk_expanded_weights(const gk_trained_projection *p) {
    bool found = false;
    EACH_MATRIX(m, p) found |= m->quantised.table != NULL;
    return found ? (int64_t)p->n * p->k : 0;
}

bool gk_needs_input(const gk_trained_projection *p) {
    bool found = false;
    EACH_MATRIX(m, p) found |= m->weight.gradient != NULL;
    EACH_ADAPTER(a, p) found |= a->a.gradient != NULL;
    return found;
}

gk_operands gk_operands_in(gk_room *room, const gk_pass *pass, const gk_trained_projection *p) {
    const size_t element = gk_dtype_size(pass->dtype);
    gk_operands o = {.of = p, .weights.count = p->count};
    for (int32_t i = 0; i < p->count; i++)
        o.weights.parts[i] = p->matrices[i].weight.values.data, o.weights.rows[i] = p->matrices[i].n;
    if (is_staged(pass, p)) {
        o.staged = gk_take(room, (int64_t)p->n * p->k, element);
        o.weights = (gk_stack){{o.staged}, {p->n}, 1};
    }
    if (has_bias(p)) o.bias = gk_take(room, p->n, element);
    o.lowering = gk_take(room, (int64_t)p->rank * p->k, element);
    o.raising = gk_take(room, (int64_t)p->n * p->rank, element);
    o.low = gk_take_rows(room, pass, p->rank);
    return o;
}

gk_operand_gradients gk_operand_gradients_in(gk_room *room, const gk_pass *pass, const gk_trained_projection *p) {
    gk_operand_gradients d = {.low = gk_take_rows(room, pass, p->rank)};
    d.lowering = gk_take(room, (int64_t)p->rank * p->k, sizeof(float));
    d.raising = gk_take(room, (int64_t)p->n * p->rank, sizeof(float));
    d.bias = gk_take(room, p->n, sizeof(float));
    return d;
}

static bool trains_raising(const gk_trained_projection *p) {
    bool found = false;
    EACH_ADAPTER(a, p) found |= a->b.gradient != NULL;
    return found;
}

static gk_raise_backward_params raise_shapes(const gk_pass *pass, const gk_trained_projection *p) {
    gk_raise_backward_params r = {.tokens = pass->tokens, .n = p->n, .rank = p->rank, .dtype = pass->dtype};
    EACH_ADAPTER(a, p) r.spans[r.count++] = (gk_span){a->first, a->n, a->column, padded(a)};
    return r;
}

size_t gk_raise_scratch(const gk_pass *pass, const gk_trained_projection *p) {
    const gk_training_ops *ops = pass->ctx->backend->training;
    const gk_raise_backward_params shapes = raise_shapes(pass, p);
    return ops->raise_backward && trains_raising(p) ? ops->raise_backward_scratch(pass->ctx, &shapes) : 0;
}

void gk_stage(gk_work *work, const gk_operands *o) {
    const gk_trained_projection *p = o->of;
    const gk_dtype dtype = work->pass->dtype;
    int32_t first = 0;
    EACH_MATRIX(m, p) {
        if (o->staged) {
            const gk_array to = gk_corner(gk_dense(o->staged, p->k, false), first, 0, dtype);
            gk_queue(work, gk_whole_move(to, values_of(m->weight, p->k), m->n, p->k, 1));
        }
        if (o->bias) {
            const gk_array to = gk_corner(gk_dense(o->bias, 0, false), 0, first, dtype);
            gk_queue(work,
                     (gk_move){to, values_of(m->bias, 0), 1, m->n, 0, m->bias.values.data != NULL, m->n, 1, false});
        }
        first += m->n;
    }
    EACH_ADAPTER(a, p) {
        const gk_array rows = gk_corner(gk_dense(o->lowering, p->k, false), a->column, 0, dtype);
        const gk_array columns = gk_corner(gk_dense(o->raising, p->rank, false), 0, a->column, dtype);
        gk_queue(work, (gk_move){rows, values_of(a->a, p->k), padded(a), p->k, 0, a->rank, p->k, 1, false});
        gk_queue(work, (gk_move){columns, values_of(a->b, a->rank), p->n, padded(a), a->first, a->n, a->rank, a->scale,
                                 false});
    }
}

typedef enum { AS_IS, B_TRANSPOSED, BOTH_TRANSPOSED } orientation;

static gk_status multiply(const gk_work *work, gk_array out, gk_array a, gk_array b, int32_t m, int32_t n, int32_t k,
                          orientation way) {
    const gk_multiply_params p = {
        out, a, b, work->workspace, m, n, k, 1, 0, way == BOTH_TRANSPOSED, way != AS_IS, work->pass->dtype};
    return work->ops->multiply(work->ctx, &p);
}

/* Of a product that is all but a pass over `columns` values of each token. */
static void announce_thin(const gk_work *work, const gk_trained_projection *p, const char *part, int32_t columns) {
    const double values = (double)work->pass->tokens * columns;
    gk_announce(work, p->name, part, 2 * values * p->rank, values);
}

static gk_status drop(const gk_work *work, const gk_trained_projection *p, const gk_adapter *a, void *out,
                      const void *in, bool add) {
    const gk_pass *pass = work->pass;
    const uint32_t stream = p->stream + (uint32_t)(a - p->adapters);
    const gk_dropout_params d = {out,    in,         pass->seed, (int64_t)pass->tokens * p->k,
                                 stream, a->dropout, add,        pass->dtype};
    return work->ops->dropout(work->ctx, &d);
}

gk_status gk_lower(const gk_work *work, const gk_operands *o, const void *x) {
    const gk_trained_projection *p = o->of;
    const gk_pass *pass = work->pass;
    const gk_array low = gk_dense(o->low, p->rank, false), lowering = gk_dense(o->lowering, p->k, false);
    if (p->rank == 0) return GK_OK;
    announce_thin(work, p, "lora_A", p->k);
    if (!gk_has_dropout(p))
        return multiply(work, low, gk_dense(x, p->k, false), lowering, pass->tokens, p->rank, p->k, AS_IS);
    EACH_ADAPTER(a, p) {
        GK_TRY(drop(work, p, a, work->dropped, x, false));
        GK_TRY(multiply(work, gk_corner(low, 0, a->column, pass->dtype), gk_dense(work->dropped, p->k, false),
                        gk_corner(lowering, a->column, 0, pass->dtype), pass->tokens, padded(a), p->k, AS_IS));
    }
    return GK_OK;
}

static void announce_product(const gk_work *work, const gk_trained_projection *p, const char *part) {
    const double tokens = work->pass->tokens, weights = (double)p->n * p->k;
    gk_announce(work, p->name, part, 2 * tokens * weights, tokens * (p->n + p->k) + weights);
}

/* Quantised ones are expanded again for each product, so that only one projection's exist at a time. */
static gk_status find_weights(const gk_work *work, const gk_operands *o, gk_stack *weights) {
    const gk_trained_projection *p = o->of;
    const gk_dtype dtype = work->pass->dtype;
    int32_t expanded = 0;
    *weights = o->weights;
    EACH_MATRIX(m, p) {
        if (!m->quantised.table) continue;
        void *out = gk_corner(gk_dense(work->expanded, p->k, false), expanded, 0, dtype).data;
        gk_announce(work, "expand", "", 0, (double)m->n * p->k * (1 + 0.5 / (double)gk_dtype_size(dtype)));
        GK_TRY(work->ctx->backend->expand(
            work->ctx, &(gk_expand_params){out, m->weight.values.data, m->quantised, m->n, p->k, dtype}));
        weights->parts[m - p->matrices] = out, expanded += m->n;
    }
    if (expanded == p->n) *weights = (gk_stack){{work->expanded}, {p->n}, 1};
    return GK_OK;
}

gk_status gk_project(const gk_work *work, const gk_operands *o, gk_product_params product, bool keeps_both) {
    const gk_trained_projection *p = o->of;
    GK_TRY(find_weights(work, o, &product.weights));
    product.bias = o->bias;
    product.low = o->low, product.adapter = o->raising, product.rank = p->rank;
    product.rows = work->pass->tokens, product.n = p->n, product.k = p->k, product.dtype = work->pass->dtype;
    announce_product(work, p, "");
    return gk_run_product(work, product, keeps_both);
}

/* Each adapter's share has its own mask, so it can't join the product, nor can a finish follow at once. */
static gk_status back_through_dropout(const gk_work *work, const gk_operands *o, gk_product_params product) {
    const gk_trained_projection *p = o->of;
    const gk_dtype dtype = product.dtype;
    const bool gated = product.finish == GK_FINISH_GATE_BACKWARD;
    const gk_array d_low = gk_dense(product.low, p->rank, false), lowering = gk_dense(o->lowering, p->k, false);
    if (gated) product.out = (void *)product.gate.d_mixed;
    product.finish = GK_FINISH_STORE, product.rank = 0;
    GK_TRY(gk_run_product(work, product, false));
    EACH_ADAPTER(a, p) {
        GK_TRY(multiply(work, gk_dense(work->dropped, p->k, false), gk_corner(d_low, 0, a->column, dtype),
                        gk_corner(lowering, a->column, 0, dtype), product.rows, p->k, padded(a), B_TRANSPOSED));
        GK_TRY(drop(work, p, a, product.out, work->dropped, true));
    }
    return gated ? work->ops->gate_backward(work->ctx, &product.gate) : GK_OK;
}

/* Fills in d->low, and d->raising if that is wanted. */
static gk_status back_through_raising(const gk_work *work, const gk_operands *o, const gk_operand_gradients *d,
                                      const void *d_y) {
    const gk_trained_projection *p = o->of;
    const int32_t tokens = work->pass->tokens;
    announce_thin(work, p, "lora_B backward", p->n);
    if (gk_raise_scratch(work->pass, p) > 0) {
        gk_raise_backward_params r = raise_shapes(work->pass, p);
        r.d_low = d->low, r.d_raising = d->raising, r.scratch = work->raise_scratch;
        r.d_y = d_y, r.low = o->low, r.raising = o->raising;
        return work->ops->raise_backward(work->ctx, &r);
    }
    const gk_array outputs = gk_dense(d_y, p->n, false);
    GK_TRY(multiply(work, gk_dense(d->low, p->rank, false), outputs, gk_dense(o->raising, p->rank, false), tokens,
                    p->rank, p->n, B_TRANSPOSED));
    if (!trains_raising(p)) return GK_OK;
    return multiply(work, gk_dense(d->raising, p->rank, true), outputs, gk_dense(o->low, p->rank, false), p->n, p->rank,
                    tokens, BOTH_TRANSPOSED);
}

gk_status gk_project_back(const gk_work *work, const gk_operands *o, const gk_operand_gradients *d,
                          gk_product_params product) {
    const gk_trained_projection *p = o->of;
    const int32_t tokens = work->pass->tokens;
    if (p->rank > 0) GK_TRY(back_through_raising(work, o, d, product.x));
    GK_TRY(find_weights(work, o, &product.weights));
    product.backward = true;
    product.low = d->low, product.adapter = o->lowering, product.rank = p->rank;
    product.rows = tokens, product.n = p->k, product.k = p->n, product.dtype = work->pass->dtype;
    announce_product(work, p, "d_input");
    return gk_has_dropout(p) ? back_through_dropout(work, o, product) : gk_run_product(work, product, false);
}

/* Gradients that lie end to end are one product. */
static gk_status weight_gradients(const gk_work *work, const gk_trained_projection *p, gk_array d_y, gk_array x) {
    const gk_pass *pass = work->pass;
    for (int32_t i = 0, first = 0, n = 0; i < p->count; first += n) {
        const gk_parameter weight = p->matrices[i].weight;
        const gk_array out = gk_dense(weight.gradient, p->k, weight.values.wide);
        n = p->matrices[i++].n;
        if (!weight.gradient) continue;
        while (i < p->count && p->matrices[i].weight.values.wide == out.wide &&
               p->matrices[i].weight.gradient == gk_corner(out, n, 0, pass->dtype).data)
            n += p->matrices[i++].n;
        const double tokens = pass->tokens, weights = (double)n * p->k;
        gk_announce(work, p->name, "d_weight", 2 * tokens * weights, tokens * (n + p->k) + weights);
        GK_TRY(multiply(work, out, gk_corner(d_y, 0, first, pass->dtype), x, n, p->k, pass->tokens, BOTH_TRANSPOSED));
    }
    return GK_OK;
}

static gk_status bias_gradients(gk_work *work, const gk_trained_projection *p, float *sums, gk_array d_y) {
    const gk_pass *pass = work->pass;
    int32_t first = 0;
    bool wanted = false;
    EACH_MATRIX(m, p) {
        gk_queue_gradient(work, m->bias, gk_dense(sums + first, 0, true), 1, m->n, 1);
        wanted |= m->bias.gradient != NULL, first += m->n;
    }
    if (!wanted) return GK_OK;
    gk_announce(work, p->name, "d_bias", 0, (double)pass->tokens * p->n);
    return work->ops->sum_rows(work->ctx,
                               &(gk_sum_rows_params){sums, d_y, work->workspace, pass->tokens, p->n, pass->dtype});
}

static gk_status adapter_gradients(gk_work *work, const gk_trained_projection *p, const gk_operand_gradients *d,
                                   gk_array x) {
    const int32_t tokens = work->pass->tokens;
    const gk_dtype dtype = work->pass->dtype;
    const gk_array d_lowering = gk_dense(d->lowering, p->k, true), d_raising = gk_dense(d->raising, p->rank, true);
    const gk_array d_low = gk_dense(d->low, p->rank, false);
    bool firsts = false;
    EACH_ADAPTER(a, p) {
        firsts |= a->a.gradient != NULL;
        gk_queue_gradient(work, a->a, gk_corner(d_lowering, a->column, 0, dtype), a->rank, p->k, 1);
        gk_queue_gradient(work, a->b, gk_corner(d_raising, a->first, a->column, dtype), a->n, a->rank, a->scale);
    }
    if (!firsts) return GK_OK;
    announce_thin(work, p, "lora_A d_weight", p->k);
    if (!gk_has_dropout(p)) return multiply(work, d_lowering, d_low, x, p->rank, p->k, tokens, BOTH_TRANSPOSED);
    EACH_ADAPTER(a, p) {
        if (!a->a.gradient) continue;
        GK_TRY(drop(work, p, a, work->dropped, x.data, false));
        GK_TRY(multiply(work, gk_corner(d_lowering, a->column, 0, dtype), gk_corner(d_low, 0, a->column, dtype),
                        gk_dense(work->dropped, p->k, false), padded(a), p->k, tokens, BOTH_TRANSPOSED));
    }
    return GK_OK;
}

gk_status gk_parameter_gradients(gk_work *work, const gk_operands *o, const gk_operand_gradients *d, const void *d_y,
                                 const void *x) {
    const gk_array outputs = gk_dense(d_y, o->of->n, false), inputs = gk_dense(x, o->of->k, false);
    GK_TRY(weight_gradients(work, o->of, outputs, inputs));
    GK_TRY(bias_gradients(work, o->of, d->bias, outputs));
    return adapter_gradients(work, o->of, d, inputs);
}
