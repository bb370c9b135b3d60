// SwiGLU and its gradient on eight elements of a row, alike for gate.cu and for the products that end in them.
#pragma once

#include "ops.cuh"

namespace gk {

// The activation is x times this.
template <gk_activation ACTIVATION> __device__ __forceinline__ float2 openings(float2 x) {
    if (ACTIVATION == GK_GELU)
        x = {x.x * (GK_GELU_LINEAR + GK_GELU_CUBIC * x.x * x.x), x.y * (GK_GELU_LINEAR + GK_GELU_CUBIC * x.y * x.y)};
    return {reciprocal_approx(1 + exp2_approx(-LOG2_E * x.x)), reciprocal_approx(1 + exp2_approx(-LOG2_E * x.y))};
}

template <gk_activation ACTIVATION> __device__ __forceinline__ float slope(float x, float opening, float active) {
    if (ACTIVATION == GK_GELU) return opening + active * (1 - opening) * (GK_GELU_LINEAR + 3 * GK_GELU_CUBIC * x * x);
    return opening + active * (1 - opening);
}

// The activation is rounded before the product, as in a rollout and in transformers.
template <typename T> __device__ __forceinline__ uint32_t gated(float2 active, float2 up) {
    const float2 rounded = unpack2<T>(pack2<T>(active.x, active.y));
    return pack2<T>(rounded.x * up.x, rounded.y * up.y);
}

template <typename T, gk_activation ACTIVATION = GK_SILU>
__device__ __forceinline__ uint4 mixed_of(uint4 gates, uint4 ups) {
    auto pair = [](uint32_t gate_bits, uint32_t up_bits) {
        const float2 gate = unpack2<T>(gate_bits), s = openings<ACTIVATION>(gate);
        return gated<T>({gate.x * s.x, gate.y * s.y}, unpack2<T>(up_bits));
    };
    return make_uint4(pair(gates.x, ups.x), pair(gates.y, ups.y), pair(gates.z, ups.z), pair(gates.w, ups.w));
}

// `mixed` comes as a gradient and leaves as the value. The other two become their gradients.
template <typename T, gk_activation ACTIVATION = GK_SILU>
__device__ __forceinline__ void gate_gradient(uint4 &gates, uint4 &ups, uint4 &mixed) {
    auto pair = [](uint32_t &gate_bits, uint32_t &up_bits, uint32_t &mixed_bits) {
        const float2 gate = unpack2<T>(gate_bits), up = unpack2<T>(up_bits), d = unpack2<T>(mixed_bits);
        const float2 s = openings<ACTIVATION>(gate), active = {gate.x * s.x, gate.y * s.y};
        gate_bits = pack2<T>(d.x * up.x * slope<ACTIVATION>(gate.x, s.x, active.x),
                             d.y * up.y * slope<ACTIVATION>(gate.y, s.y, active.y));
        up_bits = pack2<T>(d.x * active.x, d.y * active.y);
        mixed_bits = gated<T>(active, up);
    };
    pair(gates.x, ups.x, mixed.x), pair(gates.y, ups.y, mixed.y);
    pair(gates.z, ups.z, mixed.z), pair(gates.w, ups.w, mixed.w);
}

} // namespace gk
