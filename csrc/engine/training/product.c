#include "product.h"

/* With a beta of 1, cuBLAS may round a product before it adds. So what is added waits in a 16-bit output halved. */
static const float BETA = 2;

/* The small terms come first, while rounding still keeps them. */
static gk_status multiply_in_parts(const gk_work *work, const gk_product_params *p) {
    const bool adds = p->finish == GK_FINISH_ADD;
    const float scale = adds ? p->scale : 1, beta = adds ? 1 : BETA;
    const gk_array out = gk_dense(p->out, p->n, adds), x = gk_dense(p->x, p->k, false);
    gk_multiply_params m = {.out = out,
                            .workspace = work->workspace,
                            .m = p->rows,
                            .n = p->n,
                            .b_transposed = p->backward,
                            .dtype = p->dtype};
    if (adds) GK_TRY(work->ctx->backend->copy(work->ctx, p->out, p->residual, sizeof(float) * p->rows * p->n));
    if (p->bias) {
        gk_move move = gk_whole_move(out, gk_dense(p->bias, 0, false), p->rows, p->n, scale / beta);
        move.add = adds;
        GK_TRY(work->ops->convert(work->ctx, &move, 1, p->dtype));
    }
    if (p->rank > 0) {
        m.a = gk_dense(p->low, p->rank, false), m.b = gk_dense(p->adapter, p->backward ? p->n : p->rank, false);
        m.k = p->rank, m.alpha = scale / beta, m.beta = adds || p->bias ? 1 : 0;
        GK_TRY(work->ops->multiply(work->ctx, &m));
    }
    m.alpha = scale, m.beta = adds || p->bias || p->rank > 0 ? beta : 0;
    for (int32_t i = 0, first = 0; i < p->weights.count; first += p->weights.rows[i++]) {
        m.b = gk_dense(p->weights.parts[i], p->backward ? p->n : p->k, false);
        if (p->backward) {
            m.a = gk_corner(x, 0, first, p->dtype), m.k = p->weights.rows[i];
            if (i > 0) m.beta = 1;
        } else {
            m.out = gk_corner(out, 0, first, p->dtype), m.n = p->weights.rows[i];
            m.a = x, m.k = p->k;
        }
        GK_TRY(work->ops->multiply(work->ctx, &m));
    }
    return GK_OK;
}

gk_status gk_run_product(const gk_work *work, gk_product_params p, bool keeps_both) {
    const gk_training_ops *ops = work->ops;
    if (ops->fuses && ops->fuses(work->ctx, &p)) {
        if (p.finish == GK_FINISH_GATE && !keeps_both) p.gate.both = NULL;
        return ops->product(work->ctx, &p);
    }
    if (p.finish == GK_FINISH_GATE) p.out = p.gate.both;
    if (p.finish == GK_FINISH_GATE_BACKWARD) p.out = (void *)p.gate.d_mixed;
    GK_TRY(multiply_in_parts(work, &p));
    if (p.finish == GK_FINISH_GATE) return ops->gate_forward(work->ctx, &p.gate);
    return p.finish == GK_FINISH_GATE_BACKWARD ? ops->gate_backward(work->ctx, &p.gate) : GK_OK;
}
