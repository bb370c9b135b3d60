// From 4-bit codes to weights, rounded once as bitsandbytes rounds them.
#pragma once

#include "cuda/common.cuh"

namespace gk {

// A matrix's tables, in shared memory. The 16 values lie in 16 banks, so no look-up conflicts.
struct alignas(16) CodeTables {
    float values[16], nested[256], offset;

    // By all of `threads`, before a barrier.
    __device__ __forceinline__ void fill(const gk_quantised &q, int thread, int threads) {
        const float value = q.table[thread % 16], added = q.offset ? *q.offset : 0;
        for (int i = thread; q.nested_table && i < 256; i += threads) nested[i] = q.nested_table[i];
        if (thread < 16) values[thread] = value;
        if (thread == 0) offset = added;
    }

    // Eight weights, as four pairs.
    template <typename T>
    __device__ __forceinline__ void expand(uint32_t (&pairs)[4], uint32_t codes, float scale) const {
        const uint32_t firsts = codes >> 2 & 0x3c3c3c3cU, seconds = codes << 2 & 0x3c3c3c3cU; // offsets in `values`
        auto weight = [&](uint32_t offsets, int i) {
            return scale * *reinterpret_cast<const float *>(reinterpret_cast<const char *>(values) +
                                                            __byte_perm(offsets, 0, 0x4440 + i));
        };
#pragma unroll
        for (int i = 0; i < 4; i++) pairs[i] = pack2<T>(weight(firsts, i), weight(seconds, i));
    }
};

// A block's scale as it is read, so that nothing need wait for it yet.
struct StoredScale {
    float factor = 0;
    uint32_t code = 0;

    __device__ __forceinline__ void read(const gk_quantised &q, int block) {
        block += q.first_block;
        if (q.nested_table) code = __ldg(static_cast<const uint8_t *>(q.scales) + block);
        factor = __ldg(q.nested_table ? q.nested_scales + static_cast<unsigned>(block) / GK_NESTED_BLOCKS
                                      : static_cast<const float *>(q.scales) + block);
    }

    __device__ __forceinline__ float value(const gk_quantised &q, const CodeTables &tables) const {
        return q.nested_table ? __fmul_rn(tables.nested[code], factor) + tables.offset : factor;
    }
};

} // namespace gk
