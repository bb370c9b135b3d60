// The per-head RMS norm and rotation of gk_heads, for prefill and decode.
#pragma once

#include "common.cuh"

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
    __device__ __forceinline__ void norm(const void *gain, float eps) {
        float squares = 0;
#pragma unroll
        for (int i = 0; i < 8; i++) squares += low[i] * low[i] + high[i] * high[i];
        float scale = rsqrtf(warp_reduce<LANES>(squares, Sum{}) / D + eps);
        if (!gain) return;
        HeadSlice gains;
        gains.load(static_cast<const T *>(gain));
#pragma unroll
        for (int i = 0; i < 8; i++) low[i] *= scale * gains.low[i], high[i] *= scale * gains.high[i];
    }
};

// The frequencies of a lane's HeadSlice.
template <int D> struct HeadRotation {
    float inv_freq[8], scale;
    bool active;

    __device__ __forceinline__ explicit HeadRotation(const gk_heads &heads)
        : scale(heads.rope_scale), active(heads.inv_freq) {
#pragma unroll
        for (int i = 0; i < 8; i++) inv_freq[i] = active ? heads.inv_freq[threadIdx.x % (D / 16) * 8 + i] : 0;
    }

    template <typename T> __device__ __forceinline__ void apply(HeadSlice<T, D> &x, int position) const {
        // 2 pi in two parts. The fast sine is exact to 1e-6 only within one turn of zero.
        constexpr float TURN = 6.2831855F, TURN_REST = -1.7484555e-7F;
        if (!active) return;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            float angle = __fmul_rn(static_cast<float>(position), inv_freq[i]); // rounded as in HF
            float turns = rintf(angle * (1 / TURN)), sine, cosine;
            __sincosf(fmaf(turns, -TURN_REST, fmaf(turns, -TURN, angle)), &sine, &cosine);
            float a = x.low[i] * scale, b = x.high[i] * scale;
            x.low[i] = a * cosine - b * sine;
            x.high[i] = b * cosine + a * sine;
        }
    }
};

// A page's keys for one KV head; its values follow them.
template <typename T, int D> __device__ __forceinline__ T *page_keys(const gk_heads &heads, int page, int head) {
    return static_cast<T *>(heads.cache) + (static_cast<int64_t>(page) * heads.kv_heads + head) * 2 * GK_PAGE * D;
}

} // namespace gk
