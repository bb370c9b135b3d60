// Warps that fill the ring of Hopper's fused product (linear/hopper.cu) from 4-bit matrices.
//
// A slab of one line is one block of codes with one scale. A lane rounds that block's 16 possible weights, and then
// picks their bytes by permutes, so that shared memory is left to the products. The copy engine brings the
// codes into a ring of their own, in chunks of four slabs.
#pragma once

#include "codes.cuh"
#include "cuda/linear/finish.cuh"

namespace gk {

static_assert(SLAB == GK_BLOCK_WEIGHTS);

// Unlike __byte_perm, it fills a byte with its source's top bit where the selector's own is set.
__device__ __forceinline__ uint32_t permute(uint32_t a, uint32_t b, uint32_t selectors) {
    uint32_t bytes;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(a), "r"(b), "r"(selectors));
    return bytes;
}

// The weights that a block's codes stand for, with their low and high bytes apart.
template <typename T> struct BlockWeights {
    uint32_t bytes[2][4];

    __device__ __forceinline__ BlockWeights(const float4 (&values)[4], float scale) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const float4 x = values[i];
            const uint32_t a = pack2<T>(x.x * scale, x.y * scale), b = pack2<T>(x.z * scale, x.w * scale);
            bytes[0][i] = permute(a, b, 0x6420), bytes[1][i] = permute(a, b, 0x7531);
        }
    }

    __device__ __forceinline__ uint4 expand(uint32_t codes) const {
        auto four = [&](uint32_t places, uint32_t upper) {
            auto pick = [&](const uint32_t(&from)[4]) {
                return (permute(from[0], from[1], places) & ~upper) | (permute(from[2], from[3], places) & upper);
            };
            const uint32_t low = pick(bytes[0]), high = pick(bytes[1]);
            return make_uint2(permute(low, high, 0x4051), permute(low, high, 0x6273)); // a byte's high code is first
        };
        const uint32_t places = codes & 0x77777777U;
        const uint2 first = four(places, permute(codes << 4, codes, 0xd9c8));
        const uint2 second = four(places >> 16, permute(codes << 4, codes, 0xfbea));
        return make_uint4(first.x, first.y, second.x, second.y);
    }
};

// A thread keeps to one line of the tile, and takes every STRIDE-th slab. The ring is no shorter than that, so it never
// waits for a barrier that is two phases behind. One warp is too slow to keep its scheduler busy, and so are two.
template <typename T, gk_linear_kind KIND, int COLUMNS> struct Expander {
    static constexpr int THREADS = EXPANDER_WARPS * WARP, STRIDE = THREADS / COLUMNS, CHUNKS = code_chunks(COLUMNS);
    static constexpr int MATRICES = KIND == GK_LINEAR_SWIGLU ? 2 : 1, LINES = COLUMNS / MATRICES;
    static_assert(COLUMNS % WARP == 0 && THREADS % COLUMNS == 0 && (STRIDE <= CHUNK_SLABS || CHUNKS == MOST_CHUNKS));

    const gk_linear_params &p;
    const Place &at;
    const int first, count; // slabs of codes

    // `thread` counts from the first of these warps. The barriers are arrays, by their shared addresses.
    __device__ __forceinline__ void run(int thread, uint32_t full, uint32_t empty, uint32_t fetched) const {
        __shared__ CodeTables all_tables[MATRICES];
        const int line = thread % COLUMNS, matrix = line / LINES, stages = p.tiling.stages;
        int slab = __shfl_sync(ALL_LANES, thread / COLUMNS, 0), stage = slab, parity = 1;

        gk_quantised q = p.matrices[at.matrix + matrix].quantised;
        q.first_block += min(at.first + line % LINES, at.n - 1) * (p.k / SLAB) + first;
        StoredScale scale;
        if (slab < count) scale.read(q, slab);
        const int size = q.nested_table ? 1 : sizeof(float);
#pragma unroll 1
        for (int byte = 32 * slab; byte < count * size; byte += 32 * STRIDE)
            prefetch_to_l2(static_cast<const char *>(q.scales) + int64_t{size} * q.first_block + byte);
#pragma unroll
        for (int i = 0; i < MATRICES; i++) all_tables[i].fill(p.matrices[at.matrix + i].quantised, thread, THREADS);
        named_barrier_wait(2, THREADS);

        const CodeTables &tables = all_tables[matrix];
        float4 values[4];
#pragma unroll
        for (int i = 0; i < 4; i++) values[i] = load_shared(shared_address(tables.values + 4 * i));
        uint32_t step = (p.tiling.rows + COLUMNS) * ROW_BYTES;
        uint32_t to = shared_address(shared_memory()) + swizzled<SLAB>(line, 0), from = to + stages * step;
        to += p.tiling.rows * ROW_BYTES;
        keep(q.scales, q.nested_table, q.nested_scales, q.first_block, step, to, from, full, empty, fetched);
#pragma unroll 1
        for (; slab < count; slab += STRIDE) {
            const unsigned chunk = static_cast<unsigned>(slab) / CHUNK_SLABS, round = chunk / CHUNKS,
                           slot = chunk - round * CHUNKS;
            const BlockWeights<T> weights(values, scale.value(q, tables));
            scale.read(q, min(slab + STRIDE, count - 1));

            const uint32_t codes_at = (from + slot * COLUMNS * ROW_BYTES) ^ (slab - chunk * CHUNK_SLABS) * 32;
            wait_phase(fetched + slot * sizeof(Barrier), round % 2);
            const uint4 a = load_shared_bits(codes_at), b = load_shared_bits(codes_at ^ 16);
            const uint32_t codes[] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
            wait_phase(empty + stage * sizeof(Barrier), parity);
#pragma unroll
            for (int i = 0; i < 8; i++) store_shared((to + stage * step) ^ 16 * i, weights.expand(codes[i]));
            arrive_at(full + stage * sizeof(Barrier));

            stage += STRIDE;
            if (stage >= stages) stage -= stages, parity ^= 1;
        }
    }
};

} // namespace gk
