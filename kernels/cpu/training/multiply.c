/* A matrix product with either factor transposed. A task is a tile of the output, whose sums stay in fp32 while it
 * widens a slab of each factor in turn. Bound by the FMA units. */
#include "ops.h"

enum {
    ROWS = 64 * GK_TILE_ROWS, /* at most; many pay for transposing a slab of b */
    FEWEST_ROWS = 8 * GK_TILE_ROWS,
    COLUMNS = 192,
    SLAB = 64,                           /* a panel of b then stays in L1, and the whole workspace in L2 */
    PAD = GK_CACHE_LINE / sizeof(float), /* spreads rows over the L1 sets */
};

typedef struct {
    float sums[ROWS * COLUMNS];
    float a[(ROWS + PAD) * (SLAB + PAD)];
    float b[SLAB * (COLUMNS + PAD)];
    float lines[COLUMNS * (SLAB + PAD)]; /* b, before it is transposed */
} multiply_workspace;

typedef struct {
    const gk_multiply_params *p;
    int64_t rows; /* of a tile, which don't change the order of any sum */
} multiply_job;

static void read_block(const gk_simd *simd, float *to, int64_t pitch, gk_array from, int64_t row, int64_t rows,
                       int64_t column, int64_t columns, gk_dtype dtype) {
    for (int64_t i = 0; i < rows; i++) gk_read_row(simd, to + i * pitch, from, row + i, column, columns, dtype);
}

static void multiply_task(const gk_worker *worker, const void *argument, int64_t task) {
    const multiply_job *job = argument;
    const gk_multiply_params *p = job->p;
    const gk_simd *simd = worker->simd;
    multiply_workspace *space = worker->workspace;
    const int64_t across = gk_ceil_div(p->n, COLUMNS), row = task / across * job->rows,
                  column = task % across * COLUMNS;
    const int64_t rows = gk_min(job->rows, p->m - row), columns = gk_min(COLUMNS, p->n - column);
    gk_product product = {.c = space->sums,
                          .a = space->a,
                          .b = space->b,
                          .c_stride = COLUMNS,
                          .a_stride = p->a_transposed ? 1 : SLAB + PAD,
                          .a_step = p->a_transposed ? ROWS + PAD : 1,
                          .b_stride = COLUMNS + PAD,
                          .m = rows,
                          .n = gk_round_up(columns, simd->lanes),
                          .scale = p->alpha};
    if (product.n > columns) memset(space->b, 0, sizeof space->b); /* stray subnormals in spare lanes would be slow */

    for (int64_t first = 0; first < p->k && !gk_stopped(worker); first += SLAB) {
        const int64_t depth = gk_min(SLAB, p->k - first);
        if (p->a_transposed) {
            read_block(simd, space->a, product.a_step, p->a, first, depth, row, rows, p->dtype);
        } else {
            read_block(simd, space->a, product.a_stride, p->a, row, rows, first, depth, p->dtype);
        }
        if (p->b_transposed) {
            read_block(simd, space->b, product.b_stride, p->b, first, depth, column, columns, p->dtype);
        } else {
            read_block(simd, space->lines, SLAB + PAD, p->b, column, columns, first, depth, p->dtype);
            gk_transpose(space->b, product.b_stride, space->lines, SLAB + PAD, columns, depth);
        }
        product.k = depth, product.add = first > 0;
        simd->multiply(&product);
    }

    for (int64_t i = 0; i < rows; i++) {
        float *sums = space->sums + i * COLUMNS;
        if (p->beta != 0) {
            gk_read_row(simd, space->lines, p->out, row + i, column, columns, p->dtype);
            for (int64_t j = 0; j < columns; j++) sums[j] += p->beta * space->lines[j];
        }
        gk_write_row(simd, p->out, row + i, column, sums, columns, p->dtype);
    }
}

gk_status gk_cpu_multiply(gk_context *ctx, const gk_multiply_params *p) {
    const int64_t across = gk_ceil_div(p->n, COLUMNS), wanted = ctx->threads > 1 ? 2 * (int64_t)ctx->threads : 1;
    const int64_t down = gk_max(gk_ceil_div(p->m, ROWS), gk_ceil_div(wanted, across));
    const multiply_job job = {p, gk_max(FEWEST_ROWS, gk_round_up(gk_ceil_div(p->m, down), GK_TILE_ROWS))};
    return gk_parallel(ctx, multiply_task, &job, gk_ceil_div(p->m, job.rows) * across, sizeof(multiply_workspace));
}
