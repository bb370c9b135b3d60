#include "layout.h"

static gk_block_values block_values(gk_room *room, const gk_pass *pass, const gk_trained_block *block, bool mixed) {
    gk_block_values v = {.in = gk_operands_in(room, pass, &block->in)};
    v.out = gk_operands_in(room, pass, &block->out);
    v.inner = gk_take_rows(room, pass, block->in.n);
    if (mixed) v.mixed = gk_take_rows(room, pass, block->out.k);
    if (block->after.values.data) v.branch = gk_take_rows(room, pass, pass->width);
    return v;
}

static gk_layer_values layer_values(gk_room *room, const gk_pass *pass, const gk_trained_layer *layer, bool mixed) {
    const gk_heads *heads = &layer->heads;
    const int64_t rotated = (int64_t)heads->q_heads * heads->q_step + (int64_t)heads->kv_heads * heads->head_dim;
    gk_layer_values v = {.attention = block_values(room, pass, &layer->attention, true), .has_mixed = mixed};
    v.mlp = block_values(room, pass, &layer->mlp, mixed);
    v.rotated = heads->q_gain.data ? gk_dense(gk_take_rows(room, pass, rotated), rotated, false)
                                   : gk_dense(v.attention.inner, layer->attention.in.n, false);
    v.attended = gk_gates_output(layer) ? gk_take_rows(room, pass, layer->attention.out.k) : v.attention.mixed;
    v.lse = gk_take(room, (int64_t)heads->q_heads * pass->tokens, sizeof(float));
    if (gk_attends(layer) && gk_has_mlp(layer))
        v.middle = gk_take(room, (int64_t)pass->tokens * pass->width, sizeof(float));
    return v;
}

static gk_block_gradients small_gradients(gk_room *room, const gk_pass *pass, const gk_trained_block *block) {
    gk_block_gradients d = {.in = gk_operand_gradients_in(room, pass, &block->in)};
    d.out = gk_operand_gradients_in(room, pass, &block->out);
    d.gain = gk_take(room, pass->width, sizeof(float));
    d.after = gk_take(room, pass->width, sizeof(float));
    return d;
}

static int64_t widest_dropout(const gk_trained_block *block) {
    return gk_max(gk_has_dropout(&block->in) ? block->in.k : 0, gk_has_dropout(&block->out) ? block->out.k : 0);
}

static int64_t most_expanded(const gk_trained_block *block) {
    return gk_max(gk_expanded_weights(&block->in), gk_expanded_weights(&block->out));
}

static int64_t raise_bytes(const gk_pass *pass, const gk_trained_block *block) {
    return gk_max((int64_t)gk_raise_scratch(pass, &block->in), (int64_t)gk_raise_scratch(pass, &block->out));
}

gk_layout gk_lay_out(const gk_pass *pass, const gk_trained_layer *layer, gk_mode mode, gk_room *saved,
                     gk_room *scratch) {
    const bool saves = gk_uses_saved(mode), backward = mode >= GK_BACKWARD_FROM_SAVED;
    gk_layout l = {.values = layer_values(saves ? saved : scratch, pass, layer, !saves || layer->keeps_mixed)};
    l.workspace = gk_take(scratch, 1, pass->ctx->backend->training->workspace_bytes);
    l.dropped = gk_take_rows(scratch, pass, gk_max(widest_dropout(&layer->attention), widest_dropout(&layer->mlp)));
    l.expanded = gk_take(scratch, gk_max(most_expanded(&layer->attention), most_expanded(&layer->mlp)),
                         gk_dtype_size(pass->dtype));
    l.normed = gk_take_rows(scratch, pass, pass->width);
    if (backward) {
        l.d_attention = small_gradients(scratch, pass, &layer->attention);
        l.d_mlp = small_gradients(scratch, pass, &layer->mlp);
        l.d_head_gains = gk_take(scratch, 2 * (int64_t)layer->heads.head_dim, sizeof(float));
        l.raise_scratch =
            gk_take(scratch, gk_max(raise_bytes(pass, &layer->attention), raise_bytes(pass, &layer->mlp)), 1);
        l.d_y = gk_take_rows(scratch, pass, pass->width);
    }

    /* The blocks run in turn, so they share the rest. */
    gk_room mlp = *scratch;
    const int64_t plans = gk_max((int64_t)pass->forward_plan.scratch_bytes, (int64_t)pass->backward_plan.scratch_bytes);
    l.attention_scratch = gk_take(scratch, plans, 1);
    if (backward) {
        l.d_attention.inner = gk_take_rows(scratch, pass, layer->attention.in.n);
        l.d_attention.mixed = gk_take_rows(scratch, pass, layer->attention.out.k);
        /* What was saved must stay, for a second backward. */
        l.d_mlp.inner = saves ? gk_take_rows(&mlp, pass, layer->mlp.in.n) : l.values.mlp.inner;
    }
    if (backward || !l.values.has_mixed) l.d_mlp.mixed = gk_take_rows(&mlp, pass, layer->mlp.out.k);
    if (!l.values.has_mixed) l.values.mlp.mixed = l.d_mlp.mixed;
    if (mlp.bytes > scratch->bytes) *scratch = mlp;
    return l;
}
