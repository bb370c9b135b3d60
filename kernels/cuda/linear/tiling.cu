// The ways in which a matrix product can run, and the one that is taken when none was measured. Host code only.
#include "cuda/ops.cuh"
#include "linear.cuh"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace gk {
namespace {

constexpr int MOST_GRID_Z = 65535;

struct Widths {
    const int *first, *last;
    const int *begin() const { return first; }
    const int *end() const { return last; }
};

Widths fused_columns(gk_linear_kind kind) {
    static constexpr int LOGITS_COLUMNS[] = {GK_SUM_TILE};
    auto all = [](const auto &array) { return Widths{std::begin(array), std::end(array)}; };
    return kind == GK_LINEAR_LOGITS   ? all(LOGITS_COLUMNS)
           : kind == GK_LINEAR_SWIGLU ? all(SWIGLU_COLUMNS)
                                      : all(CONCAT_COLUMNS);
}

int slabs_of(const gk_linear_params &p) { return ceil_div(p.k, SLAB) + ceil_div(p.rank, SLAB); }

double weights_of(const gk_linear_params &p) {
    return static_cast<double>(p.k) * gk_output_width(&p) * (p.kind == GK_LINEAR_SWIGLU ? 2 : 1);
}

int64_t blocks_of(const gk_linear_params &p, const gk_tiling &t) {
    return static_cast<int64_t>(ceil_div(p.rows, t.rows)) * column_tiles(p, t) * std::max(1, t.splits);
}

bool can_fuse(const gk_linear_params &p, const gk_tiling &t) {
    const Widths columns = fused_columns(p.kind);
    const int most_splits = splits_k(p) && !p.in_order ? std::min(MOST_SPLITS, slabs_of(p)) : 1;
    return std::all_of(p.matrices, p.matrices + p.count, [](const gk_matrix &m) { return m.n % 2 == 0; }) &&
           std::count(columns.begin(), columns.end(), t.columns) > 0 && t.rows >= 16 && t.rows <= MOST_TILE_ROWS &&
           t.rows % 16 == 0 && t.splits >= 1 && t.splits <= most_splits && t.stages >= 2 && t.stages <= MOST_STAGES &&
           fused_shared_bytes(p, t) <= MOST_SHARED_BYTES;
}

// As many stages as are of use and fit in `bytes`.
int stages_within(const gk_linear_params &p, const gk_tiling &t, int bytes) {
    const int fit = bytes / ((t.rows + t.columns) * SLAB * 2);
    return std::clamp(std::min(fit, ceil_div(slabs_of(p), t.splits)), 2, MOST_STAGES);
}

// Calls visit(tiling) for each shape of fused tile, with its stages still to be set. Rows are cut evenly.
template <typename Visit> void each_fused_tile(const gk_linear_params &p, Visit visit) {
    for (int most = 16, last = 0; most <= MOST_TILE_ROWS; most *= 2) {
        const int rows = ceil_div(ceil_div(p.rows, ceil_div(p.rows, most)), 16) * 16;
        if (rows == last) continue;
        last = rows;
        for (int columns : fused_columns(p.kind)) {
            for (int splits = 1; splits <= MOST_SPLITS; splits++)
                visit(gk_tiling{GK_ROUTE_FUSED, rows, columns, splits});
        }
    }
}

// A short product takes half of a multiprocessor, so that the next kernel can fetch its weights beside it. A long one
// takes more, which spreads its blocks evenly.
int default_stages(const gk_context *ctx, const gk_linear_params &p, const gk_tiling &t) {
    if (p.kind == GK_LINEAR_LOGITS) return std::min(8, stages_within(p, t, 200 << 10));
    const int64_t block_bytes = ceil_div(slabs_of(p), t.splits) * t.columns * SLAB * 2;
    const bool is_long = blocks_of(p, t) <= ctx->processors && block_bytes > 160 << 10;
    return stages_within(p, t, is_long ? 160 << 10 : 110 << 10);
}

// Only ranks tiles. The factors are fitted to `grpokern tune`'s trials of five models on an H100.
double fused_cost(const gk_context *ctx, const gk_linear_params &p, const gk_tiling &t) {
    const double blocks = static_cast<double>(blocks_of(p, t));
    const double fill = blocks / ctx->processors / (t.splits > 2 ? 0.86 : 1); // a cluster stays within one GPC
    const double waves = 1 + 0.67 * (std::ceil(fill) - 1) + 0.5 * std::max(0.0, fill - 1);
    const int slabs = ceil_div(slabs_of(p), t.splits), starved = default_stages(ctx, p, t) < 3 && slabs > 2 ? 2 : 1;
    const double products = waves * slabs * starved * std::max(0.1, 0.0023 * (t.rows + t.columns));
    const double memory = weights_of(p) * 1e-6;
    const double merging =
        (t.splits > 1 ? 3.1e-4 * waves * t.rows * t.columns : 0) + 0.17 * t.splits * std::min(memory / 1.5, 8.0);
    const bool bound_by_l2 = p.rows > MOST_TILE_ROWS && p.k > 2048; // large tiles then repay their merging
    const double reread = t.rows < std::min(p.rows, 64) ? 0.27 * memory : 0;
    const double uneven = splits_k(p) && t.columns % 64 != 0 ? 2 : 0;
    return std::hypot(products, memory) + merging * (bound_by_l2 ? 0.3 : 1) + reread + uneven + 0.0018 * blocks;
}

gk_tiling default_fused(const gk_context *ctx, const gk_linear_params &p) {
    gk_tiling best = {};
    double least = INFINITY;
    each_fused_tile(p, [&](gk_tiling t) {
        t.stages = default_stages(ctx, p, t);
        const double cost = fused_cost(ctx, p, t);
        if (cost < least && can_tile(ctx, &p, &t)) best = t, least = cost;
    });
    return best;
}

// Once arithmetic bounds a product, cuBLAS's faster loop outweighs the launches that fusing saves.
bool suits_cublas(const gk_linear_params &p) {
    const double flops = 2 * p.rows * weights_of(p);
    return p.rows > MOST_TILE_ROWS && (p.kind == GK_LINEAR_LOGITS ? p.k > 1024 : flops > (p.count > 1 ? 20e9 : 4e9));
}

// The tile for which the busiest multiprocessor reads least. cuBLAS is faster once that is much; with several
// matrices it needs more launches.
gk_tiling default_portable(const gk_context *ctx, const gk_linear_params &p) {
    gk_tiling best = {};
    int64_t least = (p.count > 1 ? 400 << 10 : 128 << 10) + 1;
    for (const TileShape &tile : SMALL_TILES) {
        const gk_tiling t = {GK_ROUTE_PORTABLE, tile.rows, tile.columns};
        const int64_t bytes = ceil_div<int64_t>(blocks_of(p, t), ctx->processors) * (t.rows + t.columns) * p.k * 2;
        if (bytes < least && can_tile(ctx, &p, &t)) best = t, least = bytes;
    }
    return best;
}

} // namespace

int column_tiles(const gk_linear_params &p, const gk_tiling &t) {
    if (p.kind == GK_LINEAR_SWIGLU) return ceil_div(p.matrices[0].n, t.columns / 2);
    if (t.route != GK_ROUTE_FUSED) return ceil_div(gk_output_width(&p), t.columns);
    int tiles = 0;
    for (int i = 0; i < p.count; i++) tiles += ceil_div(p.matrices[i].n, t.columns);
    return tiles;
}

bool can_tile(const gk_context *ctx, const gk_linear_params *p, const gk_tiling *t) {
    auto same = [&](const TileShape &tile) { return tile.rows == t->rows && tile.columns == t->columns; };
    if (t->route == GK_ROUTE_LIBRARY) return true;
    const bool portable = t->route == GK_ROUTE_PORTABLE && p->kind != GK_LINEAR_LOGITS && gk_output_width(p) % 2 == 0 &&
                          std::any_of(std::begin(SMALL_TILES), std::end(SMALL_TILES), same);
    const bool fused = t->route == GK_ROUTE_FUSED && on_hopper(ctx) && can_fuse(*p, *t);
    return (portable || fused) && p->k % 8 == 0 && column_tiles(*p, *t) <= MOST_GRID_Z;
}

gk_tiling default_tiling(const gk_context *ctx, const gk_linear_params *p) {
    if (!on_hopper(ctx)) return default_portable(ctx, *p);
    return suits_cublas(*p) ? gk_tiling{GK_ROUTE_LIBRARY} : default_fused(ctx, *p);
}

int32_t tilings(const gk_context *ctx, const gk_linear_params *p, gk_tiling all[GK_MOST_TILINGS]) {
    int32_t count = 0;
    auto offer = [&](const gk_tiling &t) {
        const bool repeated = count > 0 && memcmp(&all[count - 1], &t, sizeof t) == 0;
        if (count < GK_MOST_TILINGS && !repeated && can_tile(ctx, p, &t)) all[count++] = t;
    };
    offer({GK_ROUTE_LIBRARY});
    for (const TileShape &tile : SMALL_TILES) offer({GK_ROUTE_PORTABLE, tile.rows, tile.columns});
    const int32_t unfused = count;
    each_fused_tile(*p, [&](gk_tiling t) {
        for (int kib : {0, 64, 80, 96, 110, 128, 160, 200}) {
            t.stages = kib ? stages_within(*p, t, kib << 10) : default_stages(ctx, *p, t);
            offer(t);
        }
    });
    std::stable_sort(all + unfused, all + count, [&](const gk_tiling &a, const gk_tiling &b) {
        return fused_cost(ctx, *p, a) < fused_cost(ctx, *p, b);
    });
    return count;
}

} // namespace gk
