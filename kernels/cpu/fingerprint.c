/* Fingerprints, by the rule in fingerprint.h. A task is a piece. */
#include "fingerprint.h"
#include "cpu.h"

static void sum_piece(const gk_worker *worker, const void *job, int64_t index) {
    (void)worker;
    const gk_fingerprint_params *p = job;
    const gk_piece piece = p->pieces[index];
    const int64_t whole = piece.bytes / 8;
    uint64_t sum = piece.bytes % 8 ? gk_word_print(gk_word_at(piece, whole), index, whole) : 0;
    for (int64_t i = 0; i < whole; i++) {
        uint64_t word;
        memcpy(&word, (const char *)piece.data + 8 * i, sizeof word);
        sum += gk_word_print(word, index, i);
    }
    p->sums[index] = sum;
}

gk_status gk_cpu_fingerprint(gk_context *ctx, const gk_fingerprint_params *p) {
    return gk_parallel(ctx, sum_piece, p, p->count, 0);
}
