// The fp32 residual stream [rows, width]: its start from the embedding, and each add with the RMS norm
// that follows. A block takes a row, and a thread eight elements at a time. Launch latency bounds both
// in decode, and memory in prefill.
#include "common.cuh"
#include "ops.cuh"

namespace gk {
namespace {

constexpr int MOST_THREADS = 1024;

__device__ __forceinline__ void load_floats(float (&x)[8], const float *from) {
    float4 a = *reinterpret_cast<const float4 *>(from), b = *reinterpret_cast<const float4 *>(from + 4);
    x[0] = a.x, x[1] = a.y, x[2] = a.z, x[3] = a.w, x[4] = b.x, x[5] = b.y, x[6] = b.z, x[7] = b.w;
}

__device__ __forceinline__ void store_floats(float *to, const float (&x)[8]) {
    *reinterpret_cast<float4 *>(to) = make_float4(x[0], x[1], x[2], x[3]);
    *reinterpret_cast<float4 *>(to + 4) = make_float4(x[4], x[5], x[6], x[7]);
}

template <typename T> __global__ void __launch_bounds__(MOST_THREADS) embed_kernel(const gk_embed_params p) {
    const T *from =
        static_cast<const T *>(p.table) + static_cast<int64_t>(p.tokens[blockIdx.x * p.token_stride]) * p.width;
    for (int i = threadIdx.x * 8; i < p.width; i += blockDim.x * 8) {
        float x[8];
        load8(x, from + i);
        store_floats(p.out + static_cast<int64_t>(blockIdx.x) * p.width + i, x);
    }
}

// `out` may be `delta`: each element is read and then written by the same thread.
template <typename T> __global__ void __launch_bounds__(MOST_THREADS) add_norm_kernel(const gk_add_norm_params p) {
    const int64_t row = static_cast<int64_t>(blockIdx.x) * p.width;
    const int first = threadIdx.x * 8, step = blockDim.x * 8;
    const T *gains = static_cast<const T *>(p.gain);
    float x[8], gain[8], squares = 0;
    release_next_kernel();
    if (first < p.width) load8(gain, gains + first);
    wait_previous_kernel();

    // Backwards, so that the first eight, which are usually all, stay in registers.
    for (int i = first + (p.width - 1) / step * step; i >= 0; i -= step) {
        if (i >= p.width) continue;
        load_floats(x, p.residual + row + i);
        if (p.delta) {
            float delta[8];
            load8(delta, static_cast<const T *>(p.delta) + row + i);
#pragma unroll
            for (int j = 0; j < 8; j++) x[j] += delta[j];
            store_floats(p.residual + row + i, x);
        }
#pragma unroll
        for (int j = 0; j < 8; j++) squares += x[j] * x[j];
    }
    float scale = rsqrtf(block_reduce(squares, 0.0F, Sum{}) / static_cast<float>(p.width) + p.eps);
    for (int i = first; i < p.width; i += step) {
        if (i != first) load_floats(x, p.residual + row + i), load8(gain, gains + i);
#pragma unroll
        for (int j = 0; j < 8; j++) x[j] *= scale * gain[j];
        store8(static_cast<T *>(p.out) + row + i, x);
    }
}

unsigned threads_for(int width) { return min(MOST_THREADS, ceil_div(width, 8 * WARP) * WARP); }

gk_status check_width(gk_context *ctx, int width) {
    if (width % 8 == 0) return GK_OK;
    return gk_fail(ctx, GK_UNSUPPORTED, "model: on a GPU the hidden size must be a multiple of 8, and it is %d", width);
}

} // namespace

gk_status embed(gk_context *ctx, const gk_embed_params *p) {
    GK_TRY(check_width(ctx, p->width));
    return with_dtype(p->dtype, [&](auto element) {
        return launch(ctx, embed_kernel<decltype(element)>, {"embed", dim3(p->rows), threads_for(p->width)}, *p);
    });
}

gk_status add_norm(gk_context *ctx, const gk_add_norm_params *p) {
    GK_TRY(check_width(ctx, p->width));
    return with_dtype(p->dtype, [&](auto element) {
        return launch(ctx, add_norm_kernel<decltype(element)>,
                      {"add_norm", dim3(p->rows), threads_for(p->width), 0, ctx->capturing}, *p);
    });
}

} // namespace gk
