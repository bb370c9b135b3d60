// The tiles that the portable product can take, and the one that it takes when none was measured. Host code only.
//
// Costs are microseconds, from the device's multiprocessors, bandwidth and shared memory. The other factors are fitted
// to trials of four models on an H100.
#include "cuda/ops.cuh"
#include "tile.cuh"

#include <algorithm>
#include <cmath>

namespace gk::portable {
namespace {

constexpr double READ_RATE = 145e3; // bytes from L2 to a multiprocessor

// A multiprocessor's multiply-adds. Chips with little shared memory also have narrow tensor cores.
double product_rate(const gk_context *ctx) {
    return ctx->shared_bytes < 128 << 10 ? 0.6e6 : ctx->capability == 80 ? 1.4e6 : 2.6e6;
}

double memory_cost(const gk_context *ctx, const gk_linear_params &p) {
    return 2e6 * weights_of(p) / ctx->bytes_per_second;
}

double cost(const gk_context *ctx, const gk_linear_params &p, const gk_tiling &t) {
    const int64_t blocks = static_cast<int64_t>(ceil_div(p.rows, t.rows)) * column_tiles(p, t);
    const int64_t each = ceil_div<int64_t>(blocks, ctx->processors);
    const int together = each > 1 && ctx->shared_bytes > 2 * RING_BYTES ? 2 : 1; // they hide each other's waits
    const int depth = TileShape{t.rows, t.columns}.depth();
    const double k = static_cast<double>(each) * Plan(p, t).steps * depth, sums = t.rows * t.columns;
    const double busy =
        k * (2 * (t.rows + t.columns) / READ_RATE + sums / product_rate(ctx)) * (together > 1 ? 1 : 1.3);
    const double memory = memory_cost(ctx, p) * (together > 1 ? 1.04 : 1.1);
    return 2.2 + std::cbrt(busy * busy * busy + memory * memory * memory) +
           2.5e-4 * sums * ceil_div<int64_t>(each, together);
}

// With the launches that it leaves to others: a norm, and a pass over the logits.
double library_cost(const gk_context *ctx, const gk_linear_params &p) {
    const double products =
        p.rows * weights_of(p) / ctx->processors / product_rate(ctx) / (ctx->capability == 90 ? 1.2 : 1);
    const double logits = p.kind == GK_LINEAR_LOGITS ? 4e6 * p.rows * p.matrices[0].n / ctx->bytes_per_second : 0;
    return 2.75 * p.count * (p.rank > 0 ? 2 : 1) + 2.5 + std::hypot(1.2 * memory_cost(ctx, p), products) + logits;
}

} // namespace

bool can_tile(const gk_linear_params &p, const gk_tiling &t) {
    auto same = [&](const TileShape &tile) { return tile.rows == t.rows && tile.columns == t.columns; };
    return std::any_of(std::begin(TILES), std::end(TILES), same) && !gk_any_quantised(p.matrices) &&
           (p.kind != GK_LINEAR_LOGITS || t.columns == GK_SUM_TILE);
}

int32_t tilings(const gk_context *ctx, const gk_linear_params &p, gk_tiling *all) {
    int32_t count = 0;
    for (const TileShape &tile : TILES) {
        const gk_tiling t = {GK_ROUTE_PORTABLE, tile.rows, tile.columns};
        if (gk::can_tile(ctx, &p, &t)) all[count++] = t;
    }
    std::stable_sort(all, all + count,
                     [&](const gk_tiling &a, const gk_tiling &b) { return cost(ctx, p, a) < cost(ctx, p, b); });
    return count;
}

gk_tiling default_tiling(const gk_context *ctx, const gk_linear_params &p) {
    gk_tiling all[std::size(TILES)];
    const bool rounds_as_trainer = p.in_order && p.kind == GK_LINEAR_RESIDUAL; // our warps divide k
    const bool ours = !rounds_as_trainer && tilings(ctx, p, all) > 0 && cost(ctx, p, all[0]) < library_cost(ctx, p);
    return ours ? all[0] : gk_tiling{GK_ROUTE_LIBRARY};
}

} // namespace gk::portable
