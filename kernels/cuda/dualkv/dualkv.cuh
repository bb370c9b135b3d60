// The DualKV plan: what plan.cu writes and the kernels read.
#pragma once

#include "cuda/common.cuh"

namespace gk::dualkv {

constexpr int TILE_ROWS = 128; // (token, head) rows of a forward tile: two wgmma, or four warps of 32
constexpr int TILE_KEYS = 128; // keys of a backward tile: their fp32 dK and dV take half of the registers

// Keys in a forward step, and queries in a backward step: the most whose scores fit in registers.
__host__ __device__ constexpr int step_keys(bool hopper) { return hopper ? 128 : 64; }
__host__ __device__ constexpr int step_queries(bool hopper, int head_dim) {
    return hopper && head_dim == 64 ? 128 : 64;
}

// The general kernels' (see Head). Wider heads leave registers and shared memory for smaller tiles.
struct GeneralTiles {
    int rows, step_keys;    // forward
    int keys, step_queries; // backward
};

__host__ __device__ constexpr GeneralTiles general_tiles(int head_dim) {
    if (head_dim > 2 * GK_NARROW_HEAD) return {TILE_ROWS / 2, 16, 32, 16};
    return {TILE_ROWS, head_dim > GK_NARROW_HEAD ? 32 : 64, 64, 32};
}

template <typename H> constexpr int tile_keys = H::GENERAL ? general_tiles(H::D).keys : TILE_KEYS;

// Adjacent keys, linked to the span that holds the nearest ancestor before them (or -1).
struct Span {
    int32_t begin, end, next;
};

// The queries first <= i < keys.end of one segment, and the chain of spans that they see.
struct QueryTile {
    int32_t first, steps;
    Span keys;
};

// One key tile against the query blocks first_block <= b < end_block, last first, for every query head
// of one KV head.
struct Sweep {
    int32_t key_tile, kv_head, first_block, end_block;
    int32_t partial; // the slot for its dK and dV if the tile has other sweeps, else -1
    int32_t turns;   // where its entries begin in the plan's `turns`
};

// A key tile whose dK and dV are the sum of several slots.
struct Split {
    int32_t key_tile, kv_head, first_partial, partials;
};

// An array at a byte offset into the plan or the scratch. Each launch binds its own copy of the header.
template <typename V> struct Array {
    size_t offset;
    V *data;
    void bind(const void *base) {
        data = reinterpret_cast<V *>(static_cast<char *>(const_cast<void *>(base)) + offset);
    }
};

struct ForwardPlan {
    bool hopper;
    int32_t packed_heads, tile_tokens; // a tile's row r is token r / packed_heads, head r % packed_heads
    int32_t row_to_token;              // 2^16 / packed_heads, rounded up: divides a row by multiplying
    int32_t tile_count, item_count;    // an item is a tile for one pack of heads
    int32_t packs_together;            // packs that run side by side, as their K and V fit in L2
    Array<const QueryTile> tiles;      // costliest first
    Array<const Span> spans;
    bool general;
    int32_t window; // or 0. With one, each tile has its own chain, which ends at the last key that it sees
};

// A fragment is the 16 x 8 tile of a tensor-core result, four floats a lane.
constexpr int FRAGMENT = 16 * 8;

struct BackwardPlan {
    bool hopper, deterministic;
    int32_t sweep_count, split_count;
    int32_t block_queries, block_count;
    int32_t group;             // query heads of a KV head
    Array<const Sweep> sweeps; // in starting order
    Array<const Split> splits;
    Array<const uint32_t> reach; // [keys, padded to a tile]: key j is seen by j <= i < j + reach[j]
    Array<const uint32_t> turns; // per sweep and block: how many earlier sweeps add to that block's dQ

    // In the scratch.
    Array<uint32_t> ticket; // the next sweep to start
    Array<uint32_t> added;  // [q_heads, blocks]: sweeps that have added their dQ, if deterministic
    Array<float> stats;     // [q_heads, blocks, 2, block_queries]: lse in base 2, then the sum of out * d_out
    Array<float> dq;        // [q_heads, padded tokens / 16, head_dim / 8] fragments
    Array<float> partials;  // [slots, 2 (dk, dv), tile_keys / 16, head_dim / 8] fragments

    bool general; // head_dim above is then the kernel's D
    int32_t window;
    Array<const int32_t> positions; // as `reach`, with a window
};

gk_status forward_hopper(gk_context *ctx, const gk_dualkv_params &p, const ForwardPlan &plan);
gk_status sweep_hopper(gk_context *ctx, const gk_dualkv_params &p, const BackwardPlan &plan);
gk_status sweep_general(gk_context *ctx, const gk_dualkv_params &p, const BackwardPlan &plan);
gk_status sweep_portable(gk_context *ctx, const gk_dualkv_params &p, const BackwardPlan &plan);

} // namespace gk::dualkv
