// SwiGLU and its gradient. A thread takes eight elements of a row, and reads all before it writes. Memory bounds both.
#include "gate.cuh"

namespace gk {
namespace {

constexpr int THREADS = 128;

template <typename T, gk_activation ACTIVATION, bool BACKWARD>
__global__ void __launch_bounds__(THREADS) gate_kernel(const gk_gate_params p) {
    const int64_t row = blockIdx.x;
    const int column = (blockIdx.y * THREADS + threadIdx.x) * 8;
    if (column >= p.n) return;
    auto half = [&](void *both, int up) {
        return reinterpret_cast<uint4 *>(element_at<T>(both, 2 * row + up, p.n, column));
    };
    auto whole = [&](const void *mixed) { return reinterpret_cast<uint4 *>(element_at<T>(mixed, row, p.n, column)); };
    uint4 gates = *half(p.both, 0), ups = *half(p.both, 1);
    if constexpr (BACKWARD) {
        uint4 mixed = *whole(p.d_mixed);
        gate_gradient<T, ACTIVATION>(gates, ups, mixed);
        *half(p.d_both, 0) = gates, *half(p.d_both, 1) = ups;
        if (p.mixed) *whole(p.mixed) = mixed;
    } else {
        *whole(p.mixed) = mixed_of<T, ACTIVATION>(gates, ups);
    }
}

template <bool BACKWARD> gk_status run(gk_context *ctx, const char *name, const gk_gate_params &p) {
    const Launch shape = {name, dim3(p.rows, ceil_div(p.n, 8 * THREADS)), THREADS};
    return with_dtype(p.dtype, [&](auto element) {
        using T = decltype(element);
        return launch(ctx,
                      p.activation == GK_GELU ? gate_kernel<T, GK_GELU, BACKWARD> : gate_kernel<T, GK_SILU, BACKWARD>,
                      shape, p);
    });
}

} // namespace

gk_status gate_forward(gk_context *ctx, const gk_gate_params *p) { return run<false>(ctx, "gate", *p); }
gk_status gate_backward(gk_context *ctx, const gk_gate_params *p) { return run<true>(ctx, "gate_backward", *p); }

} // namespace gk
