#include "layer.h"

typedef struct {
    gk_work work;
    const gk_trained_layer *layer;
    const gk_layout *at;
} layer_run;

/* In units of the pass's dtype: this many fp32 residuals and 16-bit rows. */
static double residual_values(const gk_pass *pass, int wide, int narrow) {
    return (double)pass->tokens * pass->width * (wide * 4.0 / (double)gk_dtype_size(pass->dtype) + narrow);
}

static gk_rotate_params rotation_of(const layer_run *r, gk_array rotated) {
    return (gk_rotate_params){.heads = r->layer->heads,
                              .raw = gk_dense(r->at->values.attention.inner, r->layer->attention.in.n, false),
                              .rotated = rotated,
                              .positions = r->work.pass->positions,
                              .workspace = r->work.workspace,
                              .tokens = r->work.pass->tokens};
}

static bool rotates(const gk_heads *heads) { return heads->inv_freq || heads->q_gain.data; }

static void announce_rotation(const layer_run *r, const char *part, int passes) {
    const gk_heads *heads = &r->layer->heads;
    const double values = (double)r->work.pass->tokens * (heads->q_heads + heads->kv_heads) * heads->head_dim;
    gk_announce(&r->work, "rope", part, 0, passes * values);
}

typedef enum { Q, K, V } part_of_row;

/* In rows of q, k and v. */
static gk_strided heads_in(const gk_heads *heads, gk_array array, part_of_row part) {
    const int64_t keys_at = (int64_t)heads->q_heads * heads->q_step,
                  kv_width = (int64_t)heads->kv_heads * heads->head_dim;
    const int64_t column = part == Q ? 0 : keys_at + (part == V) * kv_width;
    return (gk_strided){gk_corner(array, 0, column, heads->dtype).data, array.stride,
                        part == Q ? heads->q_step : heads->head_dim};
}

static gk_strided outputs_in(const gk_heads *heads, void *rows) {
    return (gk_strided){rows, (int64_t)heads->q_heads * heads->head_dim, heads->head_dim};
}

static gk_dualkv_params attention_of(const layer_run *r, const gk_placed_plan *plan) {
    const gk_heads *heads = &r->layer->heads;
    const gk_layer_values *v = &r->at->values;
    const gk_trained_block *block = &r->layer->attention;
    const gk_array inner = gk_dense(v->attention.inner, block->in.n, false);
    return (gk_dualkv_params){.out = outputs_in(heads, v->attended),
                              .q = heads_in(heads, v->rotated, Q),
                              .k = heads_in(heads, v->rotated, K),
                              .v = heads_in(heads, inner, V),
                              .lse = v->lse,
                              .plan = plan->on_device,
                              .host_plan = plan->on_host,
                              .scratch = r->at->attention_scratch,
                              .tokens = r->work.pass->tokens,
                              .q_heads = heads->q_heads,
                              .kv_heads = heads->kv_heads,
                              .head_dim = heads->head_dim,
                              .scale = r->layer->scale,
                              .dtype = heads->dtype};
}

/* Its products depend on the tree, which the profiler knows. */
static void announce_attention(const layer_run *r, const char *part, int passes) {
    const gk_trained_block *block = &r->layer->attention;
    gk_announce(&r->work, "attention", part, 0, (double)passes * r->work.pass->tokens * (block->in.n + block->out.k));
}

/* Backward with `d_inner`, the gradient of the rows that hold the gates. */
static gk_status gate_output(const layer_run *r, void *out, char *d_inner) {
    if (!gk_gates_output(r->layer)) return GK_OK;
    const gk_heads *heads = &r->layer->heads;
    const size_t first = (size_t)heads->head_dim * gk_dtype_size(heads->dtype);
    const gk_output_gate_params p = {.out = out,
                                     .attended = r->at->values.attended,
                                     .gates = (char *)r->at->values.attention.inner + first,
                                     .d_gates = d_inner ? d_inner + first : NULL,
                                     .gate_stride = r->layer->attention.in.n,
                                     .tokens = r->work.pass->tokens,
                                     .heads = heads->q_heads,
                                     .head_dim = heads->head_dim,
                                     .dtype = heads->dtype};
    return r->work.ctx->backend->output_gate(r->work.ctx, &p);
}

static gk_gate_params gate_of(const layer_run *r) {
    const gk_block_values *v = &r->at->values.mlp;
    return (gk_gate_params){.both = v->inner,
                            .mixed = v->mixed,
                            .rows = r->work.pass->tokens,
                            .n = r->layer->mlp.out.k,
                            .activation = r->layer->activation,
                            .dtype = r->work.pass->dtype};
}

/* ---- Forward ---- */

static gk_status begin_block(const layer_run *r, const gk_trained_block *block, const gk_block_values *v,
                             const float *residual, gk_product_params product, bool keeps_inner) {
    const gk_pass *pass = r->work.pass;
    const gk_norm_params norm = {.out = r->at->normed,
                                 .residual = (float *)residual, /* only read, at a rescale of 1 */
                                 .gain = block->gain.values,
                                 .eps = block->eps,
                                 .rescale = 1,
                                 .rows = pass->tokens,
                                 .width = pass->width,
                                 .dtype = pass->dtype};
    gk_announce(&r->work, "norm", "", 0, residual_values(pass, 1, 1));
    GK_TRY(pass->ctx->backend->norm(pass->ctx, &norm));
    GK_TRY(gk_lower(&r->work, &v->in, norm.out));
    product.x = norm.out, product.out = v->inner;
    return gk_project(&r->work, &v->in, product, keeps_inner);
}

/* With no `out`, it stops at what backward reads. */
static gk_status end_block(const layer_run *r, const gk_trained_block *block, const gk_block_values *v,
                           const float *residual, float *out) {
    const gk_pass *pass = r->work.pass;
    const gk_product_params product = {
        .out = out, .x = v->mixed, .finish = GK_FINISH_ADD, .residual = residual, .scale = block->residual_scale};
    GK_TRY(gk_lower(&r->work, &v->out, v->mixed));
    if (!block->after.values.data) return out ? gk_project(&r->work, &v->out, product, false) : GK_OK;

    GK_TRY(gk_project(&r->work, &v->out, (gk_product_params){.out = v->branch, .x = v->mixed}, false));
    if (!out) return GK_OK;
    const gk_add_norm_params add = {
        residual,
        v->branch,
        block->after.values,
        block->after_eps,
        {.residual = out, .rescale = 1, .rows = pass->tokens, .width = pass->width, .dtype = pass->dtype}};
    gk_announce(&r->work, "norm", "", 0, residual_values(pass, 2, 1));
    return pass->ctx->backend->add_norm(pass->ctx, &add);
}

static gk_status attention_forward(const layer_run *r, float *out, const float *residual) {
    const gk_trained_layer *layer = r->layer;
    const gk_layer_values *v = &r->at->values;
    const gk_work *work = &r->work;
    GK_TRY(begin_block(r, &layer->attention, &v->attention, residual, (gk_product_params){0}, true));
    if (rotates(&layer->heads)) {
        const gk_rotate_params rotation = rotation_of(r, v->rotated);
        announce_rotation(r, "", 2);
        GK_TRY(work->ops->rotate_forward(work->ctx, &rotation));
    }
    const gk_dualkv_params attention = attention_of(r, &work->pass->forward_plan);
    announce_attention(r, "", 1);
    GK_TRY(work->ctx->backend->dualkv_forward(work->ctx, &attention));
    GK_TRY(gate_output(r, v->attention.mixed, NULL));
    return end_block(r, &layer->attention, &v->attention, residual, out);
}

static gk_status forward(layer_run *r, float *out, const float *residual, bool for_backward) {
    const gk_trained_layer *layer = r->layer;
    const gk_layer_values *v = &r->at->values;
    gk_work *work = &r->work;
    gk_stage(work, &v->attention.in), gk_stage(work, &v->attention.out);
    gk_stage(work, &v->mlp.in), gk_stage(work, &v->mlp.out);
    GK_TRY(gk_flush(work, "stage"));
    if (!gk_has_mlp(layer)) return attention_forward(r, out, residual);
    if (gk_attends(layer)) {
        GK_TRY(attention_forward(r, v->middle, residual));
        residual = v->middle;
    }
    const gk_product_params gated = {.finish = GK_FINISH_GATE, .gate = gate_of(r)};
    GK_TRY(begin_block(r, &layer->mlp, &v->mlp, residual, gated, for_backward));
    return end_block(r, &layer->mlp, &v->mlp, residual, out);
}

/* ---- Backward ---- */

/* Through the last product, from the gradient in d_y. */
static gk_status begin_backward(layer_run *r, const gk_block_values *v, const gk_block_gradients *d,
                                gk_product_params product) {
    product.x = r->at->d_y, product.out = d->mixed;
    GK_TRY(gk_project_back(&r->work, &v->out, &d->out, product));
    return gk_parameter_gradients(&r->work, &v->out, &d->out, r->at->d_y, v->mixed);
}

/* Through the first product and the norm. `norm` has the residual and its gradients. */
static gk_status end_backward(layer_run *r, const gk_trained_block *block, const gk_block_values *v,
                              const gk_block_gradients *d, gk_norm_backward_params norm) {
    gk_work *work = &r->work;
    const gk_pass *pass = work->pass;
    GK_TRY(gk_project_back(work, &v->in, &d->in, (gk_product_params){.out = r->at->normed, .x = d->inner}));
    norm.d_normed = r->at->normed, norm.normed = gk_needs_input(&block->in) ? r->at->normed : NULL;
    norm.gain = block->gain.values, norm.d_gain = block->gain.gradient ? d->gain : NULL, norm.eps = block->eps;
    norm.workspace = work->workspace, norm.rows = pass->tokens, norm.width = pass->width, norm.dtype = pass->dtype;
    gk_announce(work, "norm", "backward", 0, residual_values(pass, 3, 1 + !!norm.normed + !!norm.rounded));
    GK_TRY(work->ops->norm_backward(work->ctx, &norm));
    gk_queue_gradient(work, block->gain, gk_dense(d->gain, 0, true), 1, pass->width, 1);
    return gk_parameter_gradients(work, &v->in, &d->in, d->inner, r->at->normed);
}

static gk_status attend_backward(layer_run *r) {
    gk_work *work = &r->work;
    const gk_trained_layer *layer = r->layer;
    const gk_heads *heads = &layer->heads;
    const gk_array d_inner = gk_dense(r->at->d_attention.inner, layer->attention.in.n, false);
    gk_dualkv_params attention = attention_of(r, &work->pass->backward_plan);
    attention.d_out = outputs_in(heads, r->at->d_attention.mixed);
    attention.dq = heads_in(heads, d_inner, Q), attention.dk = heads_in(heads, d_inner, K);
    attention.dv = heads_in(heads, d_inner, V);
    announce_attention(r, "backward", 2);
    GK_TRY(gate_output(r, r->at->d_attention.mixed, d_inner.data));
    GK_TRY(work->ctx->backend->dualkv_backward(work->ctx, &attention));
    if (!rotates(heads)) return GK_OK;

    gk_rotate_params rotation = rotation_of(r, d_inner);
    float *d_gains = r->at->d_head_gains;
    if (layer->q_gain.gradient || layer->k_gain.gradient) rotation.d_gains = d_gains;
    gk_queue_gradient(work, layer->q_gain, gk_dense(d_gains, 0, true), 1, heads->head_dim, 1);
    gk_queue_gradient(work, layer->k_gain, gk_dense(d_gains + heads->head_dim, 0, true), 1, heads->head_dim, 1);
    announce_rotation(r, "backward", heads->q_gain.data ? 3 : 2);
    return work->ops->rotate_backward(work->ctx, &rotation);
}

/* Fills in d_y for a block that norms its output. */
static gk_status branch_backward(layer_run *r, const gk_trained_block *block, const gk_block_values *v,
                                 const gk_block_gradients *d, const float *d_sum) {
    const gk_pass *pass = r->work.pass;
    const gk_branch_backward_params p = {.d_branch = r->at->d_y,
                                         .d_gain = block->after.gradient ? d->after : NULL,
                                         .d_sum = d_sum,
                                         .branch = v->branch,
                                         .gain = block->after.values,
                                         .workspace = r->work.workspace,
                                         .rows = pass->tokens,
                                         .width = pass->width,
                                         .eps = block->after_eps,
                                         .dtype = pass->dtype};
    gk_queue_gradient(&r->work, block->after, gk_dense(d->after, 0, true), 1, pass->width, 1);
    gk_announce(&r->work, "norm", "backward", 0, residual_values(pass, 1, 2));
    return r->work.ops->branch_backward(pass->ctx, &p);
}

/* And for one that doesn't. */
static gk_status round_gradient(layer_run *r, const gk_trained_block *block, const float *d_sum) {
    const int32_t tokens = r->work.pass->tokens, width = r->work.pass->width;
    const gk_array d_y = gk_dense(r->at->d_y, width, false);
    gk_queue(&r->work, gk_whole_move(d_y, gk_dense(d_sum, width, true), tokens, width, block->residual_scale));
    return gk_flush(&r->work, "round");
}

static gk_status mlp_backward(layer_run *r, float *d_residual, const float *residual, const float *d_out) {
    const gk_trained_layer *layer = r->layer;
    const gk_layout *at = r->at;
    const gk_layer_values *v = &at->values;
    GK_TRY(layer->mlp.after.values.data ? branch_backward(r, &layer->mlp, &v->mlp, &at->d_mlp, d_out)
                                        : round_gradient(r, &layer->mlp, d_out));
    gk_product_params gated = {.finish = GK_FINISH_GATE_BACKWARD, .gate = gate_of(r)};
    gated.gate.d_both = at->d_mlp.inner, gated.gate.d_mixed = at->d_mlp.mixed;
    if (v->has_mixed || !gk_needs_input(&layer->mlp.out)) gated.gate.mixed = NULL;
    const gk_norm_backward_params norm = {.d_residual = d_residual,
                                          .rounded =
                                              gk_attends(layer) && !layer->attention.after.values.data ? at->d_y : NULL,
                                          .d_sum = d_out,
                                          .residual = residual,
                                          .rounded_scale = layer->attention.residual_scale};
    GK_TRY(begin_backward(r, &v->mlp, &at->d_mlp, gated));
    return end_backward(r, &layer->mlp, &v->mlp, &at->d_mlp, norm);
}

static gk_status attention_backward(layer_run *r, float *d_residual, const float *residual, const float *d_sum) {
    const gk_trained_block *block = &r->layer->attention;
    const gk_block_values *v = &r->at->values.attention;
    const gk_block_gradients *d = &r->at->d_attention;
    const gk_norm_backward_params norm = {.d_residual = d_residual, .d_sum = d_sum, .residual = residual};
    if (block->after.values.data) {
        GK_TRY(branch_backward(r, block, v, d, d_sum));
    } else if (!gk_has_mlp(r->layer)) {
        GK_TRY(round_gradient(r, block, d_sum));
    }
    GK_TRY(begin_backward(r, v, d, (gk_product_params){0}));
    GK_TRY(attend_backward(r));
    return end_backward(r, block, v, d, norm);
}

static gk_status backward(layer_run *r, float *d_residual, const float *residual, const float *d_out) {
    const bool attends = gk_attends(r->layer), has_mlp = gk_has_mlp(r->layer);
    if (has_mlp) GK_TRY(mlp_backward(r, d_residual, attends ? r->at->values.middle : residual, d_out));
    if (attends) GK_TRY(attention_backward(r, d_residual, residual, has_mlp ? d_residual : d_out));
    return gk_flush(&r->work, "small gradients");
}

gk_status gk_run_layer(const gk_pass *pass, const gk_trained_layer *layer, const gk_layout *layout, gk_mode mode,
                       float *out, const float *residual, const float *d_out) {
    layer_run r = {.work = {.pass = pass,
                            .ctx = pass->ctx,
                            .ops = pass->ctx->backend->training,
                            .workspace = layout->workspace,
                            .dropped = layout->dropped,
                            .expanded = layout->expanded,
                            .raise_scratch = layout->raise_scratch},
                   .layer = layer,
                   .at = layout};
    if (mode <= GK_FORWARD_AND_SAVE) {
        GK_TRY(forward(&r, out, residual, mode == GK_FORWARD_AND_SAVE));
    } else {
        if (mode == GK_FORWARD_AND_BACKWARD) GK_TRY(forward(&r, NULL, residual, true));
        GK_TRY(backward(&r, out, residual, d_out));
    }
    gk_announce(&r.work, "end", "", 0, 0);
    return GK_OK;
}
