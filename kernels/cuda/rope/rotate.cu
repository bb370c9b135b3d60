// RoPE from tables, and its gradient, for `score`. D / 16 lanes take one head of q or k. Memory bounds it.
#include "cuda/ops.cuh"
#include "rope.cuh"

namespace gk {
namespace {

constexpr int THREADS = 256;

template <typename T, int D> __global__ void __launch_bounds__(THREADS) rotate_kernel(const gk_rotate_params p) {
    HeadSlice<T, D> x;
    const int64_t vector = (static_cast<int64_t>(blockIdx.x) * THREADS + threadIdx.x) / x.LANES;
    const int64_t token = vector / (p.q.heads + p.k.heads);
    if (token >= p.tokens) return;
    const int index = static_cast<int>(vector % (p.q.heads + p.k.heads)), low = x.part * 8, high = low + D / 2;
    const gk_rotated side = index < p.q.heads ? p.q : p.k;
    const int head = index < p.q.heads ? index : index - p.q.heads;
    const int64_t from = token * side.token_stride + head * side.head_stride;
    load8<T>(x.low, side.in, from + low), load8<T>(x.high, side.in, from + high);

    float cos_low[8], cos_high[8], sin_low[8], sin_high[8];
    const float *cosines = p.cosines + token * D, *sines = p.sines + token * D;
    load8(cos_low, cosines + low), load8(cos_high, cosines + high);
    load8(sin_low, sines + (p.transposed ? high : low)), load8(sin_high, sines + (p.transposed ? low : high));
#pragma unroll
    for (int i = 0; i < 8; i++) { // rounded as HeadRotation does
        const float a = x.low[i], b = x.high[i];
        x.low[i] = fmaf(b, sin_low[i], __fmul_rn(a, cos_low[i]));
        x.high[i] = fmaf(a, sin_high[i], __fmul_rn(b, cos_high[i]));
    }
    x.store(static_cast<T *>(side.out) + (token * side.heads + head) * D);
}

} // namespace

gk_status rotate(gk_context *ctx, const gk_rotate_params *p) {
    const int64_t lanes = static_cast<int64_t>(p->tokens) * (p->q.heads + p->k.heads) * p->head_dim / 16;
    const dim3 grid(static_cast<unsigned>(ceil_div<int64_t>(lanes, THREADS)));
    return with_dtype_and_head(p->dtype, p->head_dim, [&](auto element, auto size) {
        return launch(ctx, rotate_kernel<decltype(element), size.value>, {"rotate", grid, THREADS}, *p);
    });
}

} // namespace gk
