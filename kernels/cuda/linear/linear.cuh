// What the routes for gk_linear_params share.
#pragma once

#include "cuda/common.cuh"

#include <iterator>

namespace gk {

constexpr int SLAB = 64; // elements of k that our kernels take at a time: one swizzled row
constexpr int ROW_BYTES = SLAB * 2;

// A column of the matrices laid side by side.
template <typename T> struct Column {
    const T *bias;

    __device__ __forceinline__ Column(const gk_linear_params &p, int column) {
        gk_matrix matrix = p.matrices[0];
        if (column >= matrix.n) column -= matrix.n, matrix = p.matrices[1];
        if (column >= matrix.n) column -= matrix.n, matrix = p.matrices[2];
        bias = matrix.bias ? static_cast<const T *>(matrix.bias) + column : nullptr;
    }

    __device__ __forceinline__ float offset() const { return bias ? static_cast<float>(*bias) : 0.0F; }
};

__device__ __forceinline__ float activate(float x, gk_activation activation) {
    return __fdividef(x, 1 + __expf(activation == GK_GELU ? -x * (GK_GELU_LINEAR + GK_GELU_CUBIC * x * x) : -x));
}

// Rounds where the trainer's MLP does, so that the two err alike and their log-probs stay close.
template <typename T> __device__ __forceinline__ float swiglu(float gate, float up, gk_activation activation) {
    float2 inputs = unpack2<T>(pack2<T>(gate, up));
    return static_cast<float>(static_cast<T>(activate(inputs.x, activation))) * inputs.y;
}

// Calls finish(combine), so that its loop has no branch.
template <typename T, typename Finish>
__device__ __forceinline__ void with_gate(const gk_linear_params &p, Finish finish) {
    if (p.activation == GK_GELU) {
        finish([](float gate, float up) { return swiglu<T>(gate, up, GK_GELU); });
    } else if (p.fusion.x_squares.data) { // x is not rounded as the trainer's is, so there is no rounding to share
        finish([](float gate, float up) { return activate(gate, GK_SILU) * up; });
    } else {
        finish([](float gate, float up) { return swiglu<T>(gate, up, GK_SILU); });
    }
}

__device__ __forceinline__ int padded_parts(const gk_squares &squares) { return (squares.parts + 3) & ~3; }

__device__ __forceinline__ float sum_of(float4 x) { return (x.x + x.y) + (x.z + x.w); }

// Where a block of hopper.cu gets its weights: by its own copies, half by another block's, or from 4-bit codes.
enum class Feed { ALONE, PAIRED, EXPANDED };

inline Feed feed_of(const gk_linear_params &p, const gk_tiling &t) {
    return gk_any_quantised(p.matrices) ? Feed::EXPANDED : t.route == GK_ROUTE_PAIRED ? Feed::PAIRED : Feed::ALONE;
}

struct Widths {
    int count, at[8];
    const int *begin() const { return at; }
    const int *end() const { return at + count; }
};

// The columns that hopper.cu is built for.
constexpr Widths fused_columns(gk_linear_kind kind, Feed feed) {
    if (kind == GK_LINEAR_LOGITS) return {feed == Feed::EXPANDED ? 0 : 1, {GK_SUM_TILE}};
    if (kind != GK_LINEAR_SWIGLU)
        return feed == Feed::ALONE ? Widths{6, {GK_NARROWEST_TILE, 32, 48, 64, 96, 128}} : Widths{3, {64, 96, 128}};
    if (feed == Feed::ALONE) return {8, {32, 48, 64, 80, 96, 128, 160, 192}};
    return feed == Feed::PAIRED ? Widths{3, {128, 160, 192}} : Widths{4, {64, 96, 128, 192}};
}

// And its other limits.
constexpr int MOST_TILE_ROWS = 128, MOST_CLUSTER = 8, MOST_STAGES = 16, MOST_SHARED_BYTES = 224 << 10;
constexpr int EXPANDED_ROWS = 64, EXPANDER_WARPS = 12, CHUNK_SLABS = 4, MOST_CHUNKS = 8;

// The next kernel may start when this many slabs are left to ask for. Any sooner, its weights would hold up ours.
constexpr int LEAD = 3;

// Chunks of codes in a block's shared memory: as many as fit in 72 KiB.
__host__ __device__ constexpr int code_chunks(int columns) { return columns > 72 ? 576 / columns : MOST_CHUNKS; }

inline double weights_of(const gk_linear_params &p) {
    return static_cast<double>(p.k) * gk_output_width(&p) * (p.kind == GK_LINEAR_SWIGLU ? 2 : 1);
}

// Whether the fused kernel may split k. The other kinds have columns enough to fill the chip.
inline bool splits_k(const gk_linear_params &p) { return p.kind == GK_LINEAR_CONCAT || p.kind == GK_LINEAR_RESIDUAL; }

// Tiles across the output. A tile lies within one matrix.
int column_tiles(const gk_linear_params &p, const gk_tiling &tiling);
size_t fused_shared_bytes(const gk_linear_params &p, const gk_tiling &tiling);

gk_status quantised_linear(gk_context *ctx, const gk_linear_params &p);
gk_status fused_linear(gk_context *ctx, const gk_linear_params &p);

// Calls body(I) with the first integral constant I below COUNT for which matches(I) holds, or else the last.
template <int COUNT, int I = 0, typename Matches, typename Body> gk_status with_index(Matches matches, Body body) {
    if constexpr (I + 1 < COUNT) {
        if (!matches(I)) return with_index<COUNT, I + 1>(matches, body);
    }
    return body(std::integral_constant<int, I>{});
}

} // namespace gk
