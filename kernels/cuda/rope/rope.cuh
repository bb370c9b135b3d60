// The per-head RMS norm and rotation of gk_heads, for prefill and decode.
#pragma once

#include "cuda/common.cuh"

namespace gk {

template <typename H> __device__ __forceinline__ int q_step(const gk_heads &heads) {
    return H::GENERAL ? heads.q_step : H::D;
}

// A lane's share of one head: eight elements and their partners in the rotation, or sixteen that are not rotated.
// D / 16 adjacent lanes hold the head, and those past its end hold zeros.
template <typename T, typename H> struct HeadSlice {
    static constexpr int LANES = H::D / 16;
    float low[8] = {}, high[8] = {};
    int low_at, high_at, size;

    __device__ __forceinline__ explicit HeadSlice(const gk_heads &heads) : size(H::size(heads.head_dim)) {
        const int part = threadIdx.x % LANES, rotated = H::size(heads.rotated);
        low_at = 16 * part < rotated ? 8 * part : 16 * part;
        high_at = low_at + (16 * part < rotated ? rotated / 2 : 8);
    }

    __device__ __forceinline__ bool exists() const { return !H::GENERAL || low_at < size; }

    __device__ __forceinline__ void load(const T *head) {
        if (exists()) load8(low, head + low_at), load8(high, head + high_at);
    }

    __device__ __forceinline__ void load_gains(gk_values gains) {
        if (exists()) load_gains8<T>(low, gains, low_at), load_gains8<T>(high, gains, high_at);
    }

    template <typename V> __device__ __forceinline__ void store_padded(V *head) const {
        store8(head + low_at, low), store8(head + high_at, high);
    }

    template <typename V> __device__ __forceinline__ void store(V *head) const {
        if (exists()) store_padded(head);
    }

    // The whole warp must call this; a head with no gain stays as it is, unless it is a value that is normed.
    __device__ __forceinline__ void norm(const gk_heads &heads, gk_values gain, bool is_v = false) {
        float squares = 0;
#pragma unroll
        for (int i = 0; i < 8; i++) squares += low[i] * low[i] + high[i] * high[i];
        float scale = rsqrtf(warp_reduce<LANES>(squares, Sum{}) / size + heads.eps);
        if (H::GENERAL && is_v && heads.norms_v) {
#pragma unroll
            for (int i = 0; i < 8; i++) low[i] *= scale, high[i] *= scale;
        }
        if (!gain.data) return;
        HeadSlice gains(heads);
        gains.load_gains(gain);
#pragma unroll
        for (int i = 0; i < 8; i++) low[i] = low[i] * scale * gains.low[i], high[i] = high[i] * scale * gains.high[i];
    }
};

// The rotation of a lane's HeadSlice at one position.
template <typename H> struct HeadRotation {
    float cosines[8], sines[8];

    __device__ __forceinline__ HeadRotation(const gk_heads &heads, int position) {
        // 1 / pi in two parts. sincosf would take local memory for its largest angles.
        constexpr float INV_PI = 0.31830987F, INV_PI_REST = 1.28412765e-08F;
        const int first = threadIdx.x % (H::D / 16) * 8;
        const bool turns = !H::GENERAL || 2 * first < heads.rotated;
        const float scale = turns ? heads.rope_scale : 1;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const float inv_freq = heads.inv_freq && turns ? heads.inv_freq[first + i] : 0;
            const float angle = __fmul_rn(static_cast<float>(position), inv_freq); // rounded as in HF
            const float whole = 2 * rintf(angle * (INV_PI / 2));
            sincospif(fmaf(angle, INV_PI_REST, fmaf(angle, INV_PI, -whole)), &sines[i], &cosines[i]);
            sines[i] *= scale, cosines[i] *= scale;
        }
    }

    template <typename T> __device__ __forceinline__ void apply(HeadSlice<T, H> &x) const {
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const float a = x.low[i], b = x.high[i];
            x.low[i] = fmaf(-b, sines[i], __fmul_rn(a, cosines[i]));
            x.high[i] = fmaf(a, sines[i], __fmul_rn(b, cosines[i]));
        }
    }
};

// A page's keys for one KV head; its values follow them.
template <typename T, typename H> __device__ __forceinline__ T *page_keys(const gk_heads &heads, int page, int head) {
    return static_cast<T *>(heads.cache) +
           (static_cast<int64_t>(page) * heads.kv_heads + head) * 2 * GK_PAGE * H::size(heads.head_dim);
}

// Calls body(T{}, Head{}).
template <typename Body> gk_status with_heads(gk_context *ctx, const gk_heads &h, bool is_general, Body body) {
    if (h.rotated % 16 != 0) {
        return gk_fail(ctx, GK_UNSUPPORTED,
                       "RoPE over %d elements of a head is not supported on a GPU, only multiples of 16", h.rotated);
    }
    const bool plain =
        is_plain_size(h.head_dim) && h.rotated == h.head_dim && h.q_step == h.head_dim && !h.norms_v && !is_general;
    return with_head(h.dtype, h.head_dim, !plain, body);
}

} // namespace gk
