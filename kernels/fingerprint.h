/* The part of the contract for fingerprints, and the rule that the back ends share: a sum over words of 8 bytes, each
 * mixed with its place. The mixing is one to one, so a change within one word always shows. */
#ifndef GK_FINGERPRINT_H
#define GK_FINGERPRINT_H

#include "kernels.h"
#include "noise.h"

enum { GK_PIECE_BYTES = 1 << 20 };

typedef struct {
    const void *data; /* with any alignment */
    int64_t bytes;    /* at most GK_PIECE_BYTES */
} gk_piece;

typedef struct gk_fingerprint_params {
    uint64_t *sums; /* [count] */
    const gk_piece *pieces;
    int32_t count;
} gk_fingerprint_params;

/* The constants are SplitMix64's (Steele et al., 2014). */
GK_RULE uint64_t gk_word_print(uint64_t word, int64_t piece, int64_t index) {
    word += (uint64_t)(piece * (GK_PIECE_BYTES / 8) + index + 1) * 0x9E3779B97F4A7C15U;
    word = (word ^ word >> 32) * 0xBF58476D1CE4E5B9U;
    word = (word ^ word >> 32) * 0x94D049BB133111EBU;
    return word ^ word >> 32;
}

/* For a word that may be unaligned or cut short. */
GK_RULE uint64_t gk_word_at(gk_piece piece, int64_t index) {
    uint64_t word = 0;
    for (int64_t at = 8 * index; at < 8 * index + 8 && at < piece.bytes; at++)
        word |= (uint64_t)((const uint8_t *)piece.data)[at] << 8 * (at % 8);
    return word;
}

#endif
