// The gate on attention's output, and its gradient. A thread takes eight elements. Launch latency bounds it in decode,
// and memory elsewhere.
#include "common.cuh"
#include "ops.cuh"

namespace gk {
namespace {

constexpr int THREADS = 128;

template <typename T> __global__ void __launch_bounds__(THREADS) output_gate_kernel(const gk_output_gate_params p) {
    const int width = p.heads * p.head_dim, column = (blockIdx.y * THREADS + threadIdx.x) * 8;
    const int64_t token = blockIdx.x, at = token * width + column;
    const int64_t gate_at = token * p.gate_stride + column + column / p.head_dim * p.head_dim;
    release_next_kernel(), wait_previous_kernel();
    if (column >= width) return;
    float x[8], gate[8];
    load8(x, static_cast<const T *>(p.attended) + at), load8(gate, static_cast<const T *>(p.gates) + gate_at);
#pragma unroll
    for (int i = 0; i < 8; i++) gate[i] = __fdividef(1, 1 + __expf(-gate[i]));
    if (p.d_gates) {
        float d[8];
        load8(d, static_cast<const T *>(p.out) + at);
#pragma unroll
        for (int i = 0; i < 8; i++) x[i] *= d[i] * gate[i] * (1 - gate[i]);
        store8(static_cast<T *>(p.d_gates) + gate_at, x);
#pragma unroll
        for (int i = 0; i < 8; i++) x[i] = d[i];
    }
#pragma unroll
    for (int i = 0; i < 8; i++) x[i] *= gate[i];
    store8(static_cast<T *>(p.out) + at, x);
}

} // namespace

gk_status output_gate(gk_context *ctx, const gk_output_gate_params *p) {
    const dim3 grid(p->tokens, ceil_div(p->heads * p->head_dim, 8 * THREADS));
    return with_dtype(p->dtype, [&](auto element) {
        return launch(ctx, output_gate_kernel<decltype(element)>, {"output_gate", grid, THREADS, 0, ctx->capturing},
                      *p);
    });
}

} // namespace gk
