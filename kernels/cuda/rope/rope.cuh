// The per-head RMS norm and rotation of gk_heads, for prefill and decode.
#pragma once

#include "cuda/common.cuh"

namespace gk {

// A lane's share of one head: eight elements of the first half and their partners in the second.
// D / 16 adjacent lanes hold the head, and `part` says which of them this is.
template <typename T, int D> struct HeadSlice {
    static constexpr int LANES = D / 16;
    float low[8] = {}, high[8] = {};
    int part = threadIdx.x % LANES;

    __device__ __forceinline__ void load(const T *head) {
        load8(low, head + part * 8);
        load8(high, head + D / 2 + part * 8);
    }

    __device__ __forceinline__ void store(T *head) const {
        store8(head + part * 8, low);
        store8(head + D / 2 + part * 8, high);
    }

    // The whole warp must call this; a head with no gain stays as it is.
    __device__ __forceinline__ void norm(gk_values gain, float eps) {
        float squares = 0;
#pragma unroll
        for (int i = 0; i < 8; i++) squares += low[i] * low[i] + high[i] * high[i];
        float scale = rsqrtf(warp_reduce<LANES>(squares, Sum{}) / D + eps);
        if (!gain.data) return;
        HeadSlice gains;
        load8<T>(gains.low, gain, part * 8), load8<T>(gains.high, gain, D / 2 + part * 8);
#pragma unroll
        for (int i = 0; i < 8; i++) low[i] = low[i] * scale * gains.low[i], high[i] = high[i] * scale * gains.high[i];
    }
};

// The rotation of a lane's HeadSlice at one position.
template <int D> struct HeadRotation {
    float cosines[8], sines[8];

    __device__ __forceinline__ HeadRotation(const gk_heads &heads, int position) {
        // 1 / pi in two parts. sincosf would take local memory for its largest angles.
        constexpr float INV_PI = 0.31830987F, INV_PI_REST = 1.28412765e-08F;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const float inv_freq = heads.inv_freq ? heads.inv_freq[threadIdx.x % (D / 16) * 8 + i] : 0;
            const float angle = __fmul_rn(static_cast<float>(position), inv_freq); // rounded as in HF
            const float whole = 2 * rintf(angle * (INV_PI / 2));
            sincospif(fmaf(angle, INV_PI_REST, fmaf(angle, INV_PI, -whole)), &sines[i], &cosines[i]);
            sines[i] *= heads.rope_scale, cosines[i] *= heads.rope_scale;
        }
    }

    template <typename T> __device__ __forceinline__ void apply(HeadSlice<T, D> &x) const {
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const float a = x.low[i], b = x.high[i];
            x.low[i] = fmaf(-b, sines[i], __fmul_rn(a, cosines[i]));
            x.high[i] = fmaf(a, sines[i], __fmul_rn(b, cosines[i]));
        }
    }
};

// A page's keys for one KV head; its values follow them.
template <typename T, int D> __device__ __forceinline__ T *page_keys(const gk_heads &heads, int page, int head) {
    return static_cast<T *>(heads.cache) + (static_cast<int64_t>(page) * heads.kv_heads + head) * 2 * GK_PAGE * D;
}

} // namespace gk
