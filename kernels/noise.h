/* Random bits from a counter, shared by the back ends so that a seed means the same on each. */
#ifndef GK_NOISE_H
#define GK_NOISE_H

#include "kernels.h"

typedef struct {
    uint64_t first, second;
} gk_bits;

/* Philox-4x32-10 (Salmon et al., 2011). */
GK_RULE gk_bits gk_philox(uint64_t seed, uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
    uint32_t key0 = (uint32_t)seed, key1 = (uint32_t)(seed >> 32);
    for (int round = 0; round < 10; round++, key0 += 0x9E3779B9U, key1 += 0xBB67AE85U) {
        uint64_t left = (uint64_t)a * 0xD2511F53U, right = (uint64_t)c * 0xCD9E8D57U;
        a = (uint32_t)(right >> 32) ^ b ^ key0;
        b = (uint32_t)right;
        c = (uint32_t)(left >> 32) ^ d ^ key1;
        d = (uint32_t)left;
    }
    gk_bits bits = {(uint64_t)a << 32 | b, (uint64_t)c << 32 | d};
    return bits;
}

/* Dropout gives 16 bits to each element, so one draw serves a run of eight. */
GK_RULE gk_bits gk_mask_of(int64_t seed, uint32_t stream, int64_t run) {
    return gk_philox((uint64_t)seed, (uint32_t)run, (uint32_t)(run >> 32), stream, 0);
}

/* What element i of the run is multiplied by. */
GK_RULE float gk_kept(gk_bits mask, int i, float rate) {
    const uint32_t draw = (uint32_t)((i < 4 ? mask.first : mask.second) >> 16 * (i % 4)) & 0xFFFFU;
    return (float)draw + 0.5F > rate * 65536 ? 1 / (1 - rate) : 0;
}

#endif
