/* A matrix product with either factor transposed. A task is a tile of the output, whose sums stay in fp32 while it
 * widens a slab of each factor in turn. Bound by the FMA units. */
#include "ops.h"

enum {
    ROWS = 32 * GK_TILE_ROWS, /* enough to pay for transposing a slab of b */
    COLUMNS = 128,
    SLAB = 256,                          /* with the two above, 530 KB, which stays in L2 */
    PAD = GK_CACHE_LINE / sizeof(float), /* spreads rows over the L1 sets */
};

typedef struct {
    float sums[ROWS * COLUMNS];
    float a[(ROWS + PAD) * (SLAB + PAD)];
    float b[SLAB * (COLUMNS + PAD)];
    float lines[COLUMNS * (SLAB + PAD)]; /* b, before it is transposed */
} multiply_workspace;

static void read_block(const gk_simd *simd, float *to, int64_t pitch, gk_array from, int64_t row, int64_t rows,
                       int64_t column, int64_t columns, gk_dtype dtype) {
    for (int64_t i = 0; i < rows; i++) gk_read_row(simd, to + i * pitch, from, row + i, column, columns, dtype);
}

static void multiply_task(const gk_worker *worker, const void *job, int64_t task) {
    const gk_multiply_params *p = job;
    const gk_simd *simd = worker->simd;
    multiply_workspace *space = worker->workspace;
    const int64_t across = gk_ceil_div(p->n, COLUMNS), row = task / across * ROWS, column = task % across * COLUMNS;
    const int64_t rows = gk_min(ROWS, p->m - row), columns = gk_min(COLUMNS, p->n - column);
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
    const int64_t tiles = gk_ceil_div(p->m, ROWS) * gk_ceil_div(p->n, COLUMNS);
    return gk_parallel(ctx, multiply_task, p, tiles, sizeof(multiply_workspace));
}
