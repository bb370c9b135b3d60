// What the gated delta rule's two kernels share.
//
// A token changes S to decay * S + k step^T. A decode step only **holds** that update beside S, and whoever reads the
// state next applies it, so S is written once in GK_HELD_UPDATES steps.
#pragma once

#include "cuda/common.cuh"
#include "delta.h"

namespace gk::delta_rule {

constexpr int DIM = GK_GPU_DELTA_DIM, LINES = DIM + GK_EXTRA_LINES, PAST = GK_TAPS - 1;
// Among the extra lines: the count of held updates and their decays, then each one's k and its step.
constexpr int HEADER = GK_PAST_LINES, HELD = HEADER + 1;

__device__ __forceinline__ float dot(float4 a, float4 b) { return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }
__device__ __forceinline__ float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }

__device__ __forceinline__ float4 updated(float4 x, float decay, float4 k, float step) {
    return make_float4(x.x * decay + step * k.x, x.y * decay + step * k.y, x.z * decay + step * k.z,
                       x.w * decay + step * k.w);
}

template <typename T> __device__ __forceinline__ float value_at(gk_values from, int index) {
    return from.wide ? static_cast<const float *>(from.data)[index]
                     : static_cast<float>(static_cast<const T *>(from.data)[index]);
}

template <typename T> __device__ __forceinline__ float4 load4(gk_values from, int first) {
    const float2 low = load_gains2<T>(from, first), high = load_gains2<T>(from, first + 2);
    return make_float4(low.x, low.y, high.x, high.y);
}

// Of a token's row of inputs.
template <typename T> struct Rates {
    float decay, strength;

    __device__ __forceinline__ Rates(const gk_delta_params &p, const T *row, int head) {
        const T *strengths = row + gk_strength_column(&p, head);
        const float a = static_cast<float>(strengths[p.value_heads]) + value_at<T>(p.weights.step_bias, head);
        decay = expf(-expf(value_at<T>(p.weights.log_rate, head)) * (fmaxf(a, 0) + log1pf(expf(-fabsf(a)))));
        strength = sigmoid(static_cast<float>(strengths[0]));
    }
};

struct Scalars {
    float decay, strength, k_scale, q_scale, overlap; // the last is k . q, both scaled

    __device__ __forceinline__ void set_lengths(float kk, float qq, float kq) {
        k_scale = rsqrtf(kk + GK_LENGTH_EPS), q_scale = rsqrtf((qq + GK_LENGTH_EPS) * DIM);
        overlap = kq * k_scale * q_scale;
    }

    // A column's step and output, from its products with k and q before the update.
    __device__ __forceinline__ float2 step_and_output(float v, float along_k, float along_q) const {
        const float change = strength * (v - decay * k_scale * along_k);
        return make_float2(change * k_scale, decay * q_scale * along_q + change * overlap);
    }
};

gk_status step(gk_context *ctx, const gk_delta_params &p);

} // namespace gk::delta_rule
