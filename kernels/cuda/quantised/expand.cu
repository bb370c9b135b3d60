// Expands a 4-bit matrix, for a product of many rows. A thread takes eight weights at a time, and memory bounds it.
#include "codes.cuh"
#include "cuda/ops.cuh"

namespace gk {
namespace {

constexpr int THREADS = 256, ROUNDS = 8;

template <typename T> __global__ void __launch_bounds__(THREADS) expand_kernel(const gk_expand_params p) {
    __shared__ CodeTables tables;
    const int64_t words = static_cast<int64_t>(p.n) * p.k / 8,
                  first = int64_t{THREADS * ROUNDS} * blockIdx.x + threadIdx.x;
    uint32_t codes[ROUNDS] = {};
    StoredScale scales[ROUNDS];
#pragma unroll
    for (int i = 0; i < ROUNDS; i++) {
        const int64_t word = min(first + i * THREADS, words - 1);
        codes[i] = static_cast<const uint32_t *>(p.codes)[word];
        scales[i].read(p.quantised, static_cast<int>(word / (GK_BLOCK_WEIGHTS / 8)));
    }
    tables.fill(p.quantised, threadIdx.x, THREADS);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < ROUNDS; i++) {
        uint32_t x[4];
        tables.expand<T>(x, codes[i], scales[i].value(p.quantised, tables));
        if (first + i * THREADS < words)
            static_cast<uint4 *>(p.out)[first + i * THREADS] = make_uint4(x[0], x[1], x[2], x[3]);
    }
}

} // namespace

gk_status expand(gk_context *ctx, const gk_expand_params *p) {
    const dim3 grid(static_cast<unsigned>(ceil_div<int64_t>(static_cast<int64_t>(p->n) * p->k / 8, THREADS * ROUNDS)));
    return with_dtype(p->dtype, [&](auto element) {
        return launch(ctx, expand_kernel<decltype(element)>, {"expand", grid, THREADS}, *p);
    });
}

} // namespace gk
