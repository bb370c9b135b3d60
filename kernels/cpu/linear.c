/* Linear layers: out^T = W x^T, with the weights read where they lie.
 *
 * A first pass transposes x into fp32 panels, [k, one register tile of rows], so that rows lie across
 * vector lanes. A row's sums then depend neither on the other rows nor on how many there are.
 * In the second, a task is a band of weight rows times a block of x rows. It walks the band a strip at
 * a time and fetches the next strip while it multiplies this one; bf16 strips are widened in cache.
 * With FEW_ROWS or fewer, a task takes dot products instead, whose sums run in another order.
 * Bound by memory bandwidth up to about 8 rows, and by the FMA units from about 16. */
#include "cpu.h"

enum {
    FEW_ROWS = 6, /* up to here, dot products beat panels whose lanes are mostly padding */
    MAX_PANEL = GK_TILE_VECTORS * GK_MAX_LANES,
    PACK_DEPTH = 256, /* columns of x in a packing task: a panel of them stays in L1 */
    BLOCK_ROWS = 64,  /* with MAX_SLAB, 192 KB of x, which stays in L2 under a whole band */
    MAX_SLAB = 768,   /* columns multiplied at once: a strip of them stays in L1 */
    STRIP_PITCH = MAX_SLAB + GK_CACHE_LINE / sizeof(float), /* spreads a strip's rows over the L1 sets */
    MAX_BAND = 16 * GK_TALL_ROWS, /* long enough to hide that its first strip is not fetched ahead */
    BANDS_PER_THREAD = 4,         /* evens out threads that run at different speeds */
};

typedef struct linear_job {
    const gk_linear_params *p;
    const struct linear_job *adapter; /* NULL, or the same product over `low` and the adapters */
    int64_t panel;                    /* rows of x in a panel; the last may be one vector narrower */
    int64_t slab;                     /* depends on k alone, since it sets the order of the sums */
    int64_t band;                     /* weight rows in a task */
    int64_t blocks;                   /* of x rows */
    int64_t out_width;
} linear_job;

/* The part of a product that one task computes. */
typedef struct {
    int64_t row, rows;       /* of x */
    int64_t column, columns; /* rows of the weights */
} linear_patch;

typedef struct {
    float strip[GK_TALL_ROWS * STRIP_PITCH];
    float sums[MAX_BAND * BLOCK_ROWS];        /* [columns, rows rounded up to whole vectors] */
    float products[3][BLOCK_ROWS * MAX_BAND]; /* [rows, columns]: the result, SwiGLU's second input, an adapter's */
    float bias[MAX_BAND];
} linear_workspace;

size_t gk_cpu_linear_scratch(int64_t rows, int64_t k, int64_t swiglu_n) {
    (void)swiglu_n;
    return (size_t)(gk_round_up(rows, GK_MAX_LANES) * k) * sizeof(float);
}

static void pack_panel(const gk_worker *worker, const void *argument, int64_t task) {
    const linear_job *job = argument;
    const gk_linear_params *p = job->p;
    int64_t pieces = gk_ceil_div(p->k, PACK_DEPTH);
    int64_t row = task / pieces * job->panel, rows = gk_min(job->panel, p->rows - row);
    int64_t first = task % pieces * PACK_DEPTH, depth = gk_min(PACK_DEPTH, p->k - first);
    int64_t width = gk_round_up(rows, worker->simd->lanes);

    float *lines = worker->workspace;
    for (int64_t i = 0; i < rows; i++)
        worker->simd->widen_unordered(lines + i * depth, gk_at(p->x, (row + i) * p->k + first, p->dtype), depth,
                                      p->dtype);
    memset(lines + rows * depth, 0, (size_t)((width - rows) * depth) * sizeof(float));
    gk_transpose((float *)p->scratch + row * p->k + first * width, width, lines, depth, width, depth);
}

/* The weights that follow the strip at (`column`, `first`), or NULL if they are not a strip as large. */
static const char *next_strip(const linear_job *job, const gk_matrix *matrix, const linear_patch *patch, int64_t column,
                              int64_t first, int64_t height) {
    const gk_linear_params *p = job->p;
    column += height;
    if (column >= patch->columns && first + job->slab < p->k) {
        column = 0;
        first = gk_min(first + job->slab, p->k - job->slab);
    }
    if (patch->column + column + height > matrix->n) return NULL;
    return gk_at(matrix->weight, (patch->column + column) * p->k + first, p->dtype);
}

/* out [rows, columns] = x W^T over one patch, from the panels. */
static void multiply_panels(const gk_worker *worker, float *out, const linear_job *job, const gk_matrix *matrix,
                            const linear_patch *patch) {
    const gk_linear_params *p = job->p;
    const gk_simd *simd = worker->simd;
    linear_workspace *space = worker->workspace;
    const int64_t k = p->k, element = (int64_t)gk_dtype_size(p->dtype);
    const int64_t width = gk_round_up(patch->rows, simd->lanes);
    const int64_t height = width == simd->lanes ? GK_TALL_ROWS : GK_TILE_ROWS;
    gk_product product = {
        .c_stride = width, .a_step = 1, .scale = 1, .ahead_stride = k * element, .ahead_step = element};

    for (int64_t first = 0; first < k; first += job->slab) {
        product.k = gk_min(job->slab, k - first);
        product.add = first > 0;
        for (int64_t column = 0; column < patch->columns; column += height) {
            const void *weights = gk_at(matrix->weight, (patch->column + column) * k + first, p->dtype);
            product.m = gk_min(height, patch->columns - column);
            product.a = p->dtype == GK_F32 ? weights : space->strip;
            product.a_stride = p->dtype == GK_F32 ? k : STRIP_PITCH;
            if (p->dtype != GK_F32)
                for (int64_t i = 0; i < product.m; i++)
                    simd->widen_unordered(space->strip + i * STRIP_PITCH, gk_at(weights, i * k, p->dtype), product.k,
                                          p->dtype);

            product.ahead = next_strip(job, matrix, patch, column, first, height);
            for (int64_t row = 0; row < width; row += job->panel) {
                product.n = product.b_stride = gk_min(job->panel, width - row);
                product.b = (const float *)p->scratch + (patch->row + row) * k + first * product.n;
                product.c = space->sums + column * width + row;
                simd->multiply(&product);
                product.ahead = NULL;
            }
        }
    }

    gk_transpose(out, patch->columns, space->sums, width, patch->columns, patch->rows);
}

/* The same by dot products. The rows of x share out the fetching, so that memory is never idle. */
static void multiply_few_rows(const gk_simd *simd, float *out, const gk_linear_params *p, const gk_matrix *matrix,
                              const linear_patch *patch) {
    const int64_t k = p->k, last = matrix->n - 1;
    gk_dots dots = {.k = k};
    for (int64_t column = 0; column < patch->columns; column += GK_DOT_ROWS) {
        const int64_t first = patch->column + column;
        const char *next[GK_DOT_ROWS];
        for (int64_t i = 0; i < GK_DOT_ROWS; i++) {
            dots.rows[i] = gk_at(matrix->weight, gk_min(first + i, last) * k, p->dtype);
            next[i] = gk_at(matrix->weight, gk_min(first + i + GK_DOT_ROWS, last) * k, p->dtype);
        }
        for (int64_t row = 0; row < p->rows; row++) {
            dots.x = gk_at(p->x, row * k, p->dtype);
            for (int64_t i = 0; i < GK_DOT_ROWS; i++)
                dots.ahead[i] = i * p->rows / GK_DOT_ROWS == row ? next[i] : dots.x;
            float sums[GK_DOT_ROWS];
            simd->dot_rows(sums, &dots, p->dtype);
            for (int64_t i = 0; i < GK_DOT_ROWS; i++)
                if (column + i < patch->columns) out[row * patch->columns + column + i] = sums[i];
        }
    }
}

static void multiply_patch(const gk_worker *worker, float *out, const linear_job *job, const gk_matrix *matrix,
                           const linear_patch *patch) {
    const gk_linear_params *p = job->p;
    linear_workspace *space = worker->workspace;
    if (p->rows <= FEW_ROWS) {
        multiply_few_rows(worker->simd, out, p, matrix, patch);
    } else {
        multiply_panels(worker, out, job, matrix, patch);
    }
    if (job->adapter) {
        multiply_patch(worker, space->products[2], job->adapter, job->adapter->p->matrices + (matrix - p->matrices),
                       patch);
        for (int64_t i = 0; i < patch->rows * patch->columns; i++) out[i] += space->products[2][i];
    }
    if (!matrix->bias) return;
    worker->simd->widen(space->bias, gk_at(matrix->bias, patch->column, p->dtype), patch->columns, p->dtype);
    for (int64_t row = 0; row < patch->rows; row++)
        for (int64_t i = 0; i < patch->columns; i++) out[row * patch->columns + i] += space->bias[i];
}

/* Tasks go matrix by matrix and band by band. A band's blocks are adjacent, and find its weights in cache. */
static void linear_task(const gk_worker *worker, const void *argument, int64_t task) {
    const linear_job *job = argument;
    const gk_linear_params *p = job->p;
    linear_workspace *space = worker->workspace;

    const gk_matrix *matrix = p->matrices;
    int64_t band = task / job->blocks, out_column = 0;
    for (; band * job->band >= matrix->n; matrix++) {
        band -= gk_ceil_div(matrix->n, job->band);
        out_column += matrix->n;
    }
    linear_patch patch = {.row = task % job->blocks * BLOCK_ROWS, .column = band * job->band};
    patch.rows = gk_min(BLOCK_ROWS, p->rows - patch.row);
    patch.columns = gk_min(job->band, matrix->n - patch.column);

    float *result = space->products[0];
    multiply_patch(worker, result, job, matrix, &patch);
    if (p->kind == GK_LINEAR_SWIGLU) {
        multiply_patch(worker, space->products[1], job, matrix + 1, &patch);
        worker->simd->swiglu(result, space->products[1], patch.rows * patch.columns, p->activation);
    }
    gk_dtype dtype = gk_output_dtype(p);
    for (int64_t row = 0; row < patch.rows; row++) {
        void *out = gk_at(p->out, (patch.row + row) * job->out_width + out_column + patch.column, dtype);
        float *line = result + row * patch.columns;
        if (p->kind == GK_LINEAR_RESIDUAL)
            for (int64_t i = 0; i < patch.columns; i++) line[i] += ((float *)out)[i];
        worker->simd->narrow(out, line, patch.columns, dtype);
    }
}

/* Starts a job, and packs its x. */
static gk_status prepare(gk_context *ctx, linear_job *job, const gk_linear_params *p) {
    *job = (linear_job){
        .p = p,
        .panel = GK_TILE_VECTORS * gk_cpu_simd(ctx)->lanes,
        .slab = gk_round_up(gk_ceil_div(p->k, gk_ceil_div(p->k, MAX_SLAB)), GK_PAIR_RUN),
        .blocks = gk_ceil_div(p->rows, BLOCK_ROWS),
    };
    int64_t pieces = gk_ceil_div(p->rows, job->panel) * gk_ceil_div(p->k, PACK_DEPTH);
    return p->rows > FEW_ROWS ? gk_parallel(ctx, pack_panel, job, pieces, sizeof(float) * MAX_PANEL * PACK_DEPTH)
                              : GK_OK;
}

gk_status gk_cpu_linear(gk_context *ctx, const gk_linear_params *p) {
    if (p->rows == 0) return GK_OK;
    linear_job job, adapter_job;
    gk_linear_params adapter = *p;
    GK_TRY(prepare(ctx, &job, p));
    if (p->rank > 0) {
        adapter.x = p->low, adapter.k = p->rank;
        adapter.scratch = (char *)p->scratch + gk_cpu_linear_scratch(p->rows, p->k, 0);
        for (int32_t i = 0; i < p->count; i++)
            adapter.matrices[i] = (gk_matrix){.weight = p->matrices[i].adapter, .n = p->matrices[i].n};
        GK_TRY(prepare(ctx, &adapter_job, &adapter));
        job.adapter = &adapter_job;
    }
    int32_t outputs = p->kind == GK_LINEAR_CONCAT ? p->count : 1;
    for (int32_t i = 0; i < outputs; i++) job.out_width += p->matrices[i].n;
    int64_t share = gk_ceil_div(job.out_width * job.blocks, (int64_t)BANDS_PER_THREAD * ctx->threads);
    job.band = gk_min(gk_round_up(share, GK_TALL_ROWS), MAX_BAND);
    if (job.band == 0) return GK_OK;
    int64_t bands = 0;
    for (int32_t i = 0; i < outputs; i++) bands += gk_ceil_div(p->matrices[i].n, job.band);

    return gk_parallel(ctx, linear_task, &job, bands * job.blocks, sizeof(linear_workspace));
}
