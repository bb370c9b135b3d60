// The soft cap on logits. A thread takes four of them, and memory bounds it.
#include "cuda/common.cuh"
#include "cuda/ops.cuh"

namespace gk {
namespace {

constexpr int THREADS = 256, EACH = 4;

__global__ void __launch_bounds__(THREADS) cap_kernel(const gk_cap_params p) {
    const int64_t first = static_cast<int64_t>(blockIdx.x) * THREADS * EACH + threadIdx.x;
    float x[EACH];
#pragma unroll
    for (int i = 0; i < EACH; i++) x[i] = first + i * THREADS < p.count ? p.logits[first + i * THREADS] : 0;
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        const float capped = p.cap * (1 - __fdividef(2, 1 + __expf(x[i] * (2 / p.cap))));
        if (first + i * THREADS < p.count) p.logits[first + i * THREADS] = capped;
    }
}

} // namespace

gk_status cap(gk_context *ctx, const gk_cap_params *p) {
    const dim3 grid(static_cast<unsigned>(ceil_div<int64_t>(p->count, THREADS * EACH)));
    return launch(ctx, cap_kernel, {"cap", grid, THREADS}, *p);
}

} // namespace gk
