// The ways in which a matrix product can run, and the one that is taken when none was measured. Host code only.
#include "cuda/ops.cuh"
#include "linear.cuh"
#include "portable/tile.cuh"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace gk {
namespace {

constexpr int MOST_GRID_Z = 65535;
constexpr int TABLE_BYTES = 4 << 10; // of shared memory, for 4-bit matrices

int slabs_of(const gk_linear_params &p) { return ceil_div(p.k, SLAB) + ceil_div(p.rank, SLAB); }

int64_t blocks_of(const gk_linear_params &p, const gk_tiling &t) {
    return static_cast<int64_t>(ceil_div(p.rows, t.rows)) * column_tiles(p, t) * std::max(1, t.splits);
}

// Tiles of rows in a cluster.
int tiles_together(const gk_tiling &t) { return t.route == GK_ROUTE_PAIRED ? 2 : 1; }

// Expanded weights need a stage for each slab that is made at once, and the codes must stay ahead of the ring.
int fewest_stages(const gk_linear_params &p, const gk_tiling &t) {
    return gk_any_quantised(p.matrices) ? std::max(CHUNK_SLABS, EXPANDER_WARPS * WARP / t.columns) : 2;
}

static_assert(2 * CHUNK_SLABS < (code_chunks(192) - 1) * CHUNK_SLABS + 2);
int most_stages(const gk_linear_params &p) { return gk_any_quantised(p.matrices) ? 2 * CHUNK_SLABS : MOST_STAGES; }

bool can_fuse(const gk_linear_params &p, const gk_tiling &t) {
    const Feed feed = feed_of(p, t);
    const Widths columns = fused_columns(p.kind, feed);
    const int tiles = tiles_together(t);
    const int most_splits = splits_k(p) && !p.in_order ? std::min(MOST_CLUSTER / tiles, slabs_of(p)) : 1;
    if (feed == Feed::EXPANDED && (tiles > 1 || t.rows > EXPANDED_ROWS || !takes_quantised(&p))) return false;
    return std::count(columns.begin(), columns.end(), t.columns) > 0 && t.rows >= 16 && t.rows <= MOST_TILE_ROWS &&
           t.rows % 16 == 0 && ceil_div(p.rows, t.rows) % tiles == 0 && t.splits >= 1 && t.splits <= most_splits &&
           t.stages >= fewest_stages(p, t) && t.stages <= most_stages(p) &&
           fused_shared_bytes(p, t) + (feed == Feed::EXPANDED ? TABLE_BYTES : 0) <= MOST_SHARED_BYTES;
}

// As many stages as are of use and fit in `bytes`.
int stages_within(const gk_linear_params &p, const gk_tiling &t, int bytes) {
    const int fit = bytes / ((t.rows + t.columns) * ROW_BYTES);
    return std::clamp(std::min(fit, ceil_div(slabs_of(p), t.splits)), fewest_stages(p, t), most_stages(p));
}

// Calls visit(tiling) for each shape of fused tile, with its stages still to be set. Rows are cut evenly.
template <typename Visit> void each_fused_tile(const gk_linear_params &p, Visit visit) {
    for (int most = 16, last = 0; most <= MOST_TILE_ROWS; most *= 2) {
        const int rows = ceil_div(ceil_div(p.rows, ceil_div(p.rows, most)), 16) * 16;
        if (rows == last) continue;
        last = rows;
        for (gk_tiling t : {gk_tiling{GK_ROUTE_FUSED, rows}, gk_tiling{GK_ROUTE_PAIRED, rows}}) {
            if (t.route == GK_ROUTE_PAIRED && rows <= MOST_TILE_ROWS / 4) continue;
            for (int columns : fused_columns(p.kind, feed_of(p, t))) {
                for (t.columns = columns, t.splits = 1; t.splits <= MOST_CLUSTER; t.splits++) visit(t);
            }
        }
    }
}

// A short product takes half of a multiprocessor, so that the next kernel can fetch its weights beside it. A long one
// takes more, which spreads its blocks evenly.
int default_stages(const gk_context *ctx, const gk_linear_params &p, const gk_tiling &t) {
    if (feed_of(p, t) == Feed::EXPANDED) return stages_within(p, t, 139 << 10);
    const bool paired = t.route == GK_ROUTE_PAIRED;
    if (p.kind == GK_LINEAR_LOGITS) return std::min(8, stages_within(p, t, (paired || t.rows <= 16 ? 110 : 200) << 10));
    const int64_t block_bytes = ceil_div(slabs_of(p), t.splits) * t.columns * ROW_BYTES;
    const bool is_long = blocks_of(p, t) <= ctx->processors && block_bytes > 160 << 10;
    if (t.rows > MOST_TILE_ROWS / 2 && (is_long || paired)) return stages_within(p, t, 200 << 10);
    return stages_within(p, t, is_long ? 160 << 10 : 110 << 10);
}

// A cluster stays within one GPC, so large ones leave some multiprocessors idle.
double fill_of(const gk_context *ctx, const gk_linear_params &p, const gk_tiling &t) {
    const int cluster = t.splits * tiles_together(t);
    return static_cast<double>(blocks_of(p, t)) / ctx->processors / (cluster > 2 ? 0.86 : 1);
}

// Only ranks tiles. The expanders bound a slab, or with narrow tiles the reads of x do.
double expanded_cost(const gk_context *ctx, const gk_linear_params &p, const gk_tiling &t) {
    const double slab = std::max(0.0022 * t.columns, 0.003 * t.rows), merging = 3e-4 * t.rows * t.columns;
    return std::ceil(fill_of(ctx, p, t)) * (2 + ceil_div(slabs_of(p), t.splits) * slab + (t.splits > 1) * merging);
}

// Only ranks tiles. The factors are fitted to `grpokern tune`'s trials of five models on an H100, and `traffic`
// to trials on an H200.
double fused_cost(const gk_context *ctx, const gk_linear_params &p, const gk_tiling &t) {
    if (feed_of(p, t) == Feed::EXPANDED) return expanded_cost(ctx, p, t);
    const double blocks = static_cast<double>(blocks_of(p, t)), fill = fill_of(ctx, p, t);
    const bool in_turn = t.rows > MOST_TILE_ROWS / 2 && t.splits > 1; // waves of such clusters don't overlap
    const double waves = 1 + (in_turn ? 1.5 : 0.67) * (std::ceil(fill) - 1) + 0.5 * std::max(0.0, fill - 1);
    const int slabs = ceil_div(slabs_of(p), t.splits), starved = default_stages(ctx, p, t) < 3 && slabs > 2 ? 2 : 1;
    const double products = waves * slabs * starved * std::max(0.1, 0.0023 * (t.rows + t.columns));
    const double memory = weights_of(p) * 1e-6;
    const double merging =
        (t.splits > 1 ? 3.1e-4 * waves * t.rows * t.columns : 0) + 0.17 * t.splits * std::min(memory / 1.5, 8.0);
    const bool bound_by_l2 = p.rows > MOST_TILE_ROWS && p.k > 2048; // large tiles then repay their merging
    const double reread = t.rows < std::min(p.rows, 64) ? 0.27 * memory : 0;
    const double uneven = splits_k(p) && t.columns % 64 != 0 ? 2 : 0;
    const double megabytes = blocks * slabs * (t.rows + t.columns / tiles_together(t)) * ROW_BYTES * 1e-6; // from L2
    const double traffic = 0.05 * std::max(0.0, megabytes - 40) + (t.route == GK_ROUTE_PAIRED ? 0.5 : 0);
    // A small product is over soon, so the slabs that its ring can't fetch ahead count. Attention is slow to start, and
    // may only do so once qkv has asked for nearly all.
    const bool is_small = p.rows <= 64 && memory < 9;
    const int late = std::max(0, slabs - default_stages(ctx, p, t));
    const double waiting =
        is_small && (p.kind == GK_LINEAR_RESIDUAL || (p.count == 3 && late > LEAD)) ? 0.05 * late : 0;
    return waiting + std::hypot(products, memory) + merging * (bound_by_l2 ? 0.3 : 1) + reread + uneven + traffic +
           0.0018 * blocks;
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
    return p.rows > MOST_TILE_ROWS && (p.kind == GK_LINEAR_LOGITS ? p.k > 2048 : flops > (p.count > 1 ? 20e9 : 4e9));
}

} // namespace

int column_tiles(const gk_linear_params &p, const gk_tiling &t) {
    if (p.kind == GK_LINEAR_SWIGLU) return ceil_div(p.matrices[0].n, t.columns / 2);
    int tiles = 0;
    for (int i = 0; i < p.count; i++) tiles += ceil_div(p.matrices[i].n, t.columns);
    return tiles;
}

// 4-bit weights that are expanded to scratch go to cuBLAS: our kernels would fetch them before they are written.
bool can_tile(const gk_context *ctx, const gk_linear_params *p, const gk_tiling *t) {
    if (t->route == GK_ROUTE_LIBRARY) return true;
    const bool portable = t->route == GK_ROUTE_PORTABLE && portable::can_tile(*p, *t);
    const bool fused = gk_is_hoppers(*t) && on_hopper(ctx) && can_fuse(*p, *t);
    const bool even = std::all_of(p->matrices, p->matrices + p->count, [](const gk_matrix &m) { return m.n % 2 == 0; });
    return (portable || fused) && even && p->k % 8 == 0 && column_tiles(*p, *t) <= MOST_GRID_Z;
}

gk_tiling default_tiling(const gk_context *ctx, const gk_linear_params *p) {
    if (!on_hopper(ctx)) return portable::default_tiling(ctx, *p);
    return suits_cublas(*p) && !gk_any_quantised(p->matrices) ? gk_tiling{GK_ROUTE_LIBRARY} : default_fused(ctx, *p);
}

int32_t tilings(const gk_context *ctx, const gk_linear_params *p, gk_tiling all[GK_MOST_TILINGS]) {
    int32_t count = 0;
    auto offer = [&](const gk_tiling &t) {
        const bool repeated = count > 0 && memcmp(&all[count - 1], &t, sizeof t) == 0;
        if (count < GK_MOST_TILINGS && !repeated && can_tile(ctx, p, &t)) all[count++] = t;
    };
    offer({GK_ROUTE_LIBRARY});
    if (!on_hopper(ctx)) return count + portable::tilings(ctx, *p, all + count);
    each_fused_tile(*p, [&](gk_tiling t) {
        for (int kib : {0, 64, 80, 96, 110, 128, 160, 200}) {
            t.stages = kib ? stages_within(*p, t, kib << 10) : default_stages(ctx, *p, t);
            offer(t);
        }
    });
    std::stable_sort(all + 1, all + count, [&](const gk_tiling &a, const gk_tiling &b) {
        return fused_cost(ctx, *p, a) < fused_cost(ctx, *p, b);
    });
    return count;
}

} // namespace gk
