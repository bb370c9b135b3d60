#include "sparse.h"

typedef struct {
    size_t logits, experts, weights, order, starts, low, inner, outputs, shared, bytes;
} layout;

static layout lay_out(const gk_model *m, int64_t rows) {
    const size_t element = gk_dtype_size(m->dtype), tokens = (size_t)rows, pairs = tokens * (size_t)m->top_k;
    layout l = {0};
    l.logits = gk_carve(&l.bytes, tokens * (size_t)(m->max_experts + 1) * element);
    l.experts = gk_carve(&l.bytes, pairs * sizeof(int32_t));
    l.weights = gk_carve(&l.bytes, (pairs + tokens) * sizeof(float));
    l.order = gk_carve(&l.bytes, pairs * sizeof(int32_t));
    l.starts = gk_carve(&l.bytes, (size_t)(m->max_experts + 1) * sizeof(int32_t));
    l.low = gk_carve(&l.bytes, pairs * (size_t)m->max_rank * element);
    l.inner = gk_carve(&l.bytes, pairs * (size_t)m->max_expert_width * element);
    l.outputs = gk_carve(&l.bytes, pairs * (size_t)m->width * element);
    l.shared = gk_carve(&l.bytes, tokens * (size_t)m->width * element);
    return l;
}

size_t gk_sparse_bytes(const gk_model *m, int64_t rows) { return m->sparse_layers > 0 ? lay_out(m, rows).bytes : 0; }

/* `p` comes with all but the matrices. */
static gk_status multiply(gk_context *ctx, const gk_stacked *matrices, void *low, gk_grouped_params p) {
    if (matrices->rank > 0) {
        gk_grouped_params first = p;
        first.out = low, first.weights = matrices->lowering, first.n = matrices->rank, first.gated = false;
        GK_TRY(ctx->backend->grouped(ctx, &first));
    }
    p.weights = matrices->weights, p.adapter = matrices->adapter, p.low = low, p.rank = matrices->rank;
    return ctx->backend->grouped(ctx, &p);
}

gk_status gk_run_experts(gk_forward *f, const gk_layer *layer, int32_t first, int32_t rows) {
    const gk_model *m = f->model;
    const gk_experts *e = &layer->experts;
    const gk_pass *pass = f->pass;
    const layout at = lay_out(m, rows);
    char *room = pass->workspace + f->at.experts, *x = gk_row_of(f, f->at.hidden, first, m->width);
    int32_t *chosen = f->decode ? (int32_t *)(room + at.experts)
                                : pass->choices + (int64_t)e->first_choice * pass->tokens + (int64_t)first * e->top_k;
    const gk_routes routes = {chosen,
                              (float *)(room + at.weights),
                              (int32_t *)(room + at.order),
                              (int32_t *)(room + at.starts),
                              rows,
                              e->top_k,
                              e->count};
    gk_route_params route = {.routes = routes,
                             .logits = room + at.logits,
                             .stride = gk_outputs(&e->router),
                             .normalises = e->normalises,
                             .ring_width = gk_choices(m),
                             .dtype = m->dtype};
    if (pass->rows) {
        route.rows = pass->rows + first;
        route.rings = pass->rings + (int64_t)first * GK_BURST * route.ring_width + e->first_choice;
    }
    gk_announce_op(f, "route");
    GK_TRY(gk_project_rows(f, room + at.logits, &e->router, x, rows, GK_LINEAR_CONCAT, layer->activation));
    GK_TRY(f->ctx->backend->route(f->ctx, &route));

    const bool shares = layer->mlp.in.count > 0;
    if (shares) {
        char *mixed = pass->workspace + f->at.mlp;
        gk_announce_op(f, "gate_up");
        GK_TRY(gk_project_rows(f, mixed, &layer->mlp.in, x, rows, GK_LINEAR_SWIGLU, layer->activation));
        gk_announce_op(f, "down");
        GK_TRY(gk_project_rows(f, room + at.shared, &layer->mlp.out, mixed, rows, GK_LINEAR_CONCAT, layer->activation));
    }
    gk_grouped_params p = {.routes = routes,
                           .out = room + at.inner,
                           .x = x,
                           .scratch = pass->workspace + f->at.linear,
                           .n = e->width,
                           .k = m->width,
                           .by_token = true,
                           .gated = true,
                           .activation = layer->activation,
                           .dtype = m->dtype};
    gk_announce_op(f, "experts");
    GK_TRY(multiply(f->ctx, &e->in, room + at.low, p));
    p.x = p.out, p.out = room + at.outputs, p.n = m->width, p.k = e->width, p.by_token = p.gated = false;
    GK_TRY(multiply(f->ctx, &e->out, room + at.low, p));
    float *residual = (float *)(pass->workspace + f->at.residual) + (int64_t)first * m->width;
    return f->ctx->backend->combine(
        f->ctx, &(gk_combine_params){routes, residual, p.out, shares ? room + at.shared : NULL, m->width, m->dtype});
}
