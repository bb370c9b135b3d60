// Ends the head's forward product: a block adds up one row's tiles. If the product left the logits' exponentials, it
// makes those the slopes of the row's log-prob: as a rule by a factor and one element, and else by a pass over the row.
#include "tile.cuh"

namespace gk {
namespace {

constexpr int THREADS = 256, LOADS = 4; // in flight for each thread

template <typename T>
__global__ void __launch_bounds__(THREADS, 2) merge_kernel(const gk_product_params p, int columns) {
    const gk_logprob_params &h = p.head;
    const int64_t row = blockIdx.x, target = h.targets[row];
    const int count = ceil_div(p.n, columns);
    const TileMoments *tiles = static_cast<const TileMoments *>(p.scratch) + row * count;
    // Read before the barriers below, after which one thread replaces it.
    const float picked = target >= 0 && target < p.n ? h.logprob[row] : NAN;
    float top = -FLT_MAX, sum = 0, weighted = 0;
    for (int i = threadIdx.x; i < count; i += THREADS) top = fmaxf(top, tiles[i].top);
    top = block_reduce(top, -FLT_MAX, Max{});
    for (int i = threadIdx.x; i < count; i += THREADS) {
        const float d = (tiles[i].top - top) * h.inv_temperature, e = __expf(d);
        sum += e * tiles[i].sum;
        weighted += e > 0 ? e * (tiles[i].weighted + d * tiles[i].sum) : 0;
    }
    sum = block_reduce(sum, 0.0F, Sum{}), weighted = block_reduce(weighted, 0.0F, Sum{});
    const float log_sum = logf(sum), logprob = (picked - top) * h.inv_temperature - log_sum;
    if (threadIdx.x == 0) {
        h.lse[row] = top * h.inv_temperature + log_sum, h.logprob[row] = logprob;
        if (h.entropy) h.entropy[row] = log_sum - weighted / sum;
    }
    if (!h.d_logits) return;

    T *slopes = element_at<T>(h.d_logits, row, p.n, 0);
    bool absolute = true;
    for (int i = threadIdx.x; i < count; i += THREADS) absolute &= is_absolute<T>(tiles[i].top, h.inv_temperature);
    absolute = __syncthreads_and(absolute);
    for (int first = threadIdx.x * 8; !absolute && first < p.n; first += THREADS * LOADS * 8) {
        float x[LOADS][8];
#pragma unroll
        for (int i = 0; i < LOADS; i++)
            if (const int at = first + i * THREADS * 8; at < p.n) load8(x[i], slopes + at);
#pragma unroll
        for (int i = 0; i < LOADS; i++) {
            const int at = first + i * THREADS * 8;
            if (at >= p.n) break;
            const float own = tiles[at / columns].top, base = is_absolute<T>(own, h.inv_temperature) ? own : 0;
            const float share = -p.scale * __expf((own - top) * h.inv_temperature - log_sum);
            const float unlevel = __expf(-base * h.inv_temperature); // apart, since the two together may underflow
#pragma unroll
            for (int j = 0; j < 8; j++) x[i][j] = x[i][j] * unlevel * share;
            store8(slopes + at, x[i]);
        }
    }
    __syncthreads();
    if (threadIdx.x != 0) return;
    const float factor = absolute ? -p.scale * expf(-(top * h.inv_temperature + log_sum)) : 1;
    p.factors[row] = factor;
    // From the log-prob, since a rounded probability near 1 would leave nothing of the difference.
    if (target >= 0 && target < p.n) slopes[target] = static_cast<T>(-p.scale * expm1f(logprob) / factor);
}

} // namespace

gk_status merge_tiles(gk_context *ctx, const gk_product_params &p, int tile_columns) {
    const Launch shape = {"logprob_merge", dim3(p.rows), THREADS};
    return with_dtype(
        p.dtype, [&](auto element) { return launch(ctx, merge_kernel<decltype(element)>, shape, p, tile_columns); });
}

} // namespace gk
