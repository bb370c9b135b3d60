// SwiGLU and its gradient on eight elements of a row, alike for gate.cu and for the products that end in them.
#pragma once

#include "ops.cuh"

namespace gk {

__device__ __forceinline__ float2 sigmoids(float2 x) {
    return {reciprocal_approx(1 + exp2_approx(-LOG2_E * x.x)), reciprocal_approx(1 + exp2_approx(-LOG2_E * x.y))};
}

// SiLU is rounded before the product, as in a rollout and in transformers.
template <typename T> __device__ __forceinline__ uint32_t gated(float2 active, float2 up) {
    const float2 rounded = unpack2<T>(pack2<T>(active.x, active.y));
    return pack2<T>(rounded.x * up.x, rounded.y * up.y);
}

template <typename T> __device__ __forceinline__ uint4 mixed_of(uint4 gates, uint4 ups) {
    auto pair = [](uint32_t gate_bits, uint32_t up_bits) {
        const float2 gate = unpack2<T>(gate_bits), s = sigmoids(gate);
        return gated<T>({gate.x * s.x, gate.y * s.y}, unpack2<T>(up_bits));
    };
    return make_uint4(pair(gates.x, ups.x), pair(gates.y, ups.y), pair(gates.z, ups.z), pair(gates.w, ups.w));
}

// `mixed` comes as a gradient and leaves as the value. The other two become their gradients.
template <typename T> __device__ __forceinline__ void gate_gradient(uint4 &gates, uint4 &ups, uint4 &mixed) {
    auto pair = [](uint32_t &gate_bits, uint32_t &up_bits, uint32_t &mixed_bits) {
        const float2 gate = unpack2<T>(gate_bits), up = unpack2<T>(up_bits), d = unpack2<T>(mixed_bits);
        const float2 s = sigmoids(gate), active = {gate.x * s.x, gate.y * s.y};
        gate_bits = pack2<T>(d.x * up.x * (s.x + active.x * (1 - s.x)), d.y * up.y * (s.y + active.y * (1 - s.y)));
        up_bits = pack2<T>(d.x * active.x, d.y * active.y);
        mixed_bits = gated<T>(active, up);
    };
    pair(gates.x, ups.x, mixed.x), pair(gates.y, ups.y, mixed.y);
    pair(gates.z, ups.z, mixed.z), pair(gates.w, ups.w, mixed.w);
}

} // namespace gk
