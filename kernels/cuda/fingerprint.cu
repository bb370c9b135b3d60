// Fingerprints, by the rule in fingerprint.h. A block sums a piece, and memory bounds it.
#include "common.cuh"
#include "fingerprint.h"
#include "ops.cuh"

namespace gk {
namespace {

constexpr int THREADS = 256, IN_FLIGHT = 4, ROUND = THREADS * IN_FLIGHT; // pairs of words

__global__ void __launch_bounds__(THREADS) fingerprint_kernel(const gk_fingerprint_params p) {
    const gk_piece piece = p.pieces[blockIdx.x];
    const int bytes = static_cast<int>(piece.bytes), thread = static_cast<int>(threadIdx.x);
    const int pairs = reinterpret_cast<uintptr_t>(piece.data) % 16 == 0 ? bytes / 16 / ROUND * ROUND : 0;
    uint64_t sum = 0;
#pragma unroll 1
    for (int first = thread; first < pairs; first += ROUND) {
        ulonglong2 read[IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++) read[i] = static_cast<const ulonglong2 *>(piece.data)[first + i * THREADS];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++) {
            const int64_t word = 2 * (int64_t{first} + i * THREADS);
            sum += gk_word_print(read[i].x, blockIdx.x, word) + gk_word_print(read[i].y, blockIdx.x, word + 1);
        }
    }
#pragma unroll 1
    for (int word = 2 * pairs + thread; 8 * word < bytes; word += THREADS)
        sum += gk_word_print(gk_word_at(piece, word), blockIdx.x, word);
    sum = block_reduce(sum, uint64_t{0}, Sum{});
    if (thread == 0) p.sums[blockIdx.x] = sum;
}

} // namespace

gk_status fingerprint(gk_context *ctx, const gk_fingerprint_params *p) {
    return launch(ctx, fingerprint_kernel, {"fingerprint", dim3(p->count), THREADS}, *p);
}

} // namespace gk
