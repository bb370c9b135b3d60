// Dropout by a mask that is drawn again whenever it is needed. A thread takes one draw's elements. Memory bounds it.
#include "noise.h"
#include "ops.cuh"

namespace gk {
namespace {

constexpr int THREADS = 256;

template <typename T> __global__ void __launch_bounds__(THREADS) dropout_kernel(const gk_dropout_params p) {
    const int64_t run = int64_t{blockIdx.x} * THREADS + threadIdx.x;
    if (run * 8 >= p.count) return;
    float x[8], before[8] = {};
    load8(x, static_cast<const T *>(p.in) + run * 8);
    if (p.add) load8(before, static_cast<const T *>(p.out) + run * 8);
    const gk_bits mask = gk_mask_of(*p.seed, p.stream, run);
#pragma unroll
    for (int i = 0; i < 8; i++) x[i] = x[i] * gk_kept(mask, i, p.rate) + before[i];
    store8(static_cast<T *>(p.out) + run * 8, x);
}

} // namespace

gk_status dropout(gk_context *ctx, const gk_dropout_params *p) {
    const Launch shape = {"dropout", dim3(ceil_div<int64_t>(p->count, 8 * THREADS)), THREADS};
    return with_dtype(p->dtype,
                      [&](auto element) { return launch(ctx, dropout_kernel<decltype(element)>, shape, *p); });
}

} // namespace gk
