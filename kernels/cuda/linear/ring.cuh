// The ring of slabs in a block of hopper.cu, and the warp that keeps it filled.
#pragma once

#include "finish.cuh"

namespace gk {

// Each factor, and the adapter's that continues it from the next whole slab.
struct Maps {
    CUtensorMap x[2], weights[3][2];
};

// A stage of the ring is the tile's rows of x, then its weights. A warpgroup always reads 64 rows; those past the
// tile's give sums that are never stored.
struct Barriers {
    Barrier full[MOST_STAGES], empty[MOST_STAGES], inbox, codes[MOST_CHUNKS];
};

constexpr uint32_t EMPTY = offsetof(Barriers, empty); // from a stage's full barrier to its empty one

// For a value that all lanes share. The compiler would otherwise work it out again in every pass of a loop.
template <typename V> __device__ __forceinline__ V fixed(V value) { return __shfl_sync(ALL_LANES, value, 0); }

// Goes round the ring. `place` counts in units of `unit` bytes.
struct Cursor {
    uint32_t place, full, parity = 0;
    uint32_t step, first_place, first_full, end;

    __device__ __forceinline__ Cursor(const gk_tiling &tiling, Barriers &barriers, uint32_t ring, int unit)
        : place(fixed(ring)), full(fixed(shared_address(barriers.full))),
          step(fixed((tiling.rows + tiling.columns) * ROW_BYTES / unit)), first_place(place), first_full(full),
          end(fixed<uint32_t>(full + tiling.stages * sizeof(Barrier))) {}

    __device__ __forceinline__ void advance() {
        place += step, full += sizeof(Barrier);
        if (full == end) place = first_place, full = first_full, parity ^= 1;
    }
};

// A slab of k: in the weights, or past them in the adapters.
struct Slab {
    int column, adapter = 0;

    __device__ __forceinline__ Slab(int index, int k) : column(index * SLAB) {
        if (column >= k) column -= ceil_div(k, SLAB) * SLAB, adapter = 1;
    }

    __device__ __forceinline__ void advance(int k) {
        column += SLAB;
        if (column >= k && !adapter) column = 0, adapter = 1;
    }
};

// Of the block that has this one's share of k for the other tile of a pair.
__device__ __forceinline__ int partner() { return blockIdx.x + (1 - blockIdx.y % 2) * gridDim.x; }

// Run by a warp, of which one lane does the work. `coded` of the slabs are 4-bit codes.
template <gk_linear_kind KIND, int COLUMNS, Feed FEED>
__device__ __forceinline__ void feed(const Maps &maps, const gk_linear_params &p, const Place &at, Barriers &barriers,
                                     int first, int count, int coded) {
    constexpr int HALF_BYTES = COLUMNS / 2 * ROW_BYTES, CHUNKS = code_chunks(COLUMNS);
    const int x_bytes = p.tiling.rows * ROW_BYTES, ahead = fixed(min(p.tiling.stages, count));
    const int k = fixed(p.k), first_row = fixed(at.first_row);
    const uint64_t kept = evict_normally(), once = evict_first();
    Cursor stage(p.tiling, barriers, shared_address(shared_memory()), 1), early = stage;
    Slab slab(first, p.k), early_slab = slab;
    auto fetch_tile = [&](uint32_t to, int adapter, int column, uint32_t full) {
        if constexpr (FEED == Feed::PAIRED) {
            const int half = blockIdx.y % 2, up = KIND == GK_LINEAR_SWIGLU ? half : 0;
            copy_box_to_blocks(to + half * HALF_BYTES, maps.weights[at.matrix + up][adapter], column,
                               at.first + (half - up) * COLUMNS / 2, full, (1 | 1 << gridDim.x) << blockIdx.x, once);
        } else {
            copy_box_async(to, maps.weights[at.matrix][adapter], column, at.first, full, once);
            if (KIND == GK_LINEAR_SWIGLU)
                copy_box_async(to + HALF_BYTES, maps.weights[1][adapter], column, at.first, full, once);
        }
    };
    auto fetch_weights = [&](const Cursor &to, Slab from) {
        if (FEED == Feed::EXPANDED && !from.adapter) return expect_at(to.full, x_bytes);
        if (FEED == Feed::EXPANDED) arrive_at(to.full, COLUMNS); // in place of the expanders
        expect_at(to.full, to.step);
        fetch_tile(to.place + x_bytes, from.adapter, from.column, to.full);
    };
    auto fetch_codes = [&](int chunk) {
        if (chunk * CHUNK_SLABS >= coded) return;
        const uint32_t full = shared_address(&barriers.codes[chunk % CHUNKS]);
        expect_at(full, 2 * HALF_BYTES);
        fetch_tile(stage.first_place + p.tiling.stages * stage.step + chunk % CHUNKS * 2 * HALF_BYTES, 0,
                   (first + chunk * CHUNK_SLABS) * (SLAB / CHUNK_SLABS), full);
    };
    auto fetch_x = [&] { copy_box_async(stage.place, maps.x[slab.adapter], slab.column, first_row, stage.full, kept); };

    if (!one_lane()) return;
    prefetch_map(maps.x[0]);
#pragma unroll 1
    for (int chunk = 0; FEED == Feed::EXPANDED && chunk < CHUNKS; chunk++) fetch_codes(chunk);
#pragma unroll 1
    for (int i = 0; i < ahead; i++, early.advance(), early_slab.advance(k)) fetch_weights(early, early_slab);
    if (count - ahead <= LEAD) release_next_kernel();
    wait_previous_kernel();
#pragma unroll 1
    for (int i = 0; i < ahead; i++, stage.advance(), slab.advance(k)) fetch_x();
#pragma unroll 1
    for (int left = count - ahead; left > 0; left--, stage.advance(), slab.advance(k)) {
        if (left == LEAD) release_next_kernel();
        wait_phase(stage.full + EMPTY, stage.parity ^ 1);
        fetch_weights(stage, slab), fetch_x();
        const int used = count - ahead - left + 1; // slabs, whose codes have therefore been read
        if (FEED == Feed::EXPANDED && used % CHUNK_SLABS == 0) fetch_codes(used / CHUNK_SLABS - 1 + CHUNKS);
    }
}

} // namespace gk
