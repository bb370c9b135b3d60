// Copies of cached keys and values: out of their pages, and along them. A thread moves 16 bytes of a key at a time, and
// memory bounds both.
#include "common.cuh"
#include "ops.cuh"

namespace gk {
namespace {

constexpr int THREADS = 256, PER_CHUNK = 8; // elements in 16 bytes

__global__ void __launch_bounds__(THREADS) gather_kernel(const gk_gather_params p) {
    const gk_heads &h = p.heads;
    const int chunks = h.head_dim / PER_CHUNK, per_token = 2 * h.kv_heads * chunks;
    const int64_t index = static_cast<int64_t>(blockIdx.x) * THREADS + threadIdx.x, token = index / per_token;
    if (token >= p.tokens) return;
    const int within = static_cast<int>(index - token * per_token), block = within / chunks, chunk = within % chunks;
    const int slot = p.slots[token];
    if (slot < 0) return;
    const int64_t line = (static_cast<int64_t>(slot / GK_PAGE) * 2 * h.kv_heads + block) * GK_PAGE + slot % GK_PAGE;
    uint4 *to = block % 2 ? static_cast<uint4 *>(h.v) + token * (h.v_stride / PER_CHUNK)
                          : static_cast<uint4 *>(h.k) + token * (h.k_stride / PER_CHUNK);
    to[block / 2 * chunks + chunk] = static_cast<const uint4 *>(h.cache)[line * chunks + chunk];
}

// A thread has one column of a sequence to itself. It goes from the last page to the first, so that no key is
// overwritten unread.
__global__ void __launch_bounds__(THREADS) shift_kernel(const gk_shift_params p) {
    const int chunks = p.key_bytes / 16, per_layer = 2 * p.kv_heads * chunks;
    const int index = blockIdx.y * THREADS + threadIdx.x, layer = index / per_layer, within = index % per_layer;
    if (layer >= p.layers) return;
    const gk_shift shift = p.shifts[blockIdx.x];
    const int32_t *pages = p.pages + shift.pages_at;
    const int64_t per_page = per_layer * GK_PAGE;
    uint4 *column = static_cast<uint4 *>(p.arena) + static_cast<int64_t>(layer) * p.page_count * per_page +
                    within / chunks * GK_PAGE * chunks + within % chunks;
#pragma unroll 1
    for (int i = shift.count; i > 0; i--) {
        uint4 *page = column + pages[i] * per_page;
        const uint4 *before = column + pages[i - 1] * per_page + (i > 1 ? GK_PAGE - shift.tail : 0) * chunks;
        uint4 keys[GK_PAGE];
#pragma unroll
        for (int key = 0; key < GK_PAGE; key++)
            keys[key] = *(key < shift.tail ? before + key * chunks : page + (key - shift.tail) * chunks);
#pragma unroll
        for (int key = 0; key < GK_PAGE; key++) page[key * chunks] = keys[key];
    }
}

} // namespace

gk_status gather(gk_context *ctx, const gk_gather_params *p) {
    const int64_t threads = int64_t{2} * p->tokens * p->heads.kv_heads * p->heads.head_dim / PER_CHUNK;
    const dim3 grid(static_cast<unsigned>(ceil_div<int64_t>(threads, THREADS)));
    return launch(ctx, gather_kernel, {"gather", grid, THREADS}, *p);
}

gk_status shift(gk_context *ctx, const gk_shift_params *p) {
    const dim3 grid(p->count, ceil_div(p->layers * 2 * p->kv_heads * (p->key_bytes / 16), THREADS));
    return launch(ctx, shift_kernel, {"shift", grid, THREADS}, *p);
}

} // namespace gk
