// Prefill's q/k norm, RoPE and cache write. Each token has q_heads + 2 * kv_heads vectors of D, and
// D / 16 lanes take one vector. Memory bounds it.
#include "cuda/ops.cuh"
#include "rope.cuh"

namespace gk {
namespace {

constexpr int THREADS = 256;

template <typename T, typename H>
__global__ void __launch_bounds__(THREADS) rope_store_kernel(const gk_rope_store_params p) {
    using Slice = HeadSlice<T, H>;
    const gk_heads &h = p.heads;
    const int per_token = h.q_heads + 2 * h.kv_heads, size = H::size(h.head_dim);
    const int64_t vector = (static_cast<int64_t>(blockIdx.x) * THREADS + threadIdx.x) / Slice::LANES;
    const int64_t token = vector / per_token;
    const int index = static_cast<int>(vector % per_token), head = (index - h.q_heads) % h.kv_heads;
    const bool is_q = index < h.q_heads, is_v = index >= h.q_heads + h.kv_heads, valid = token < p.tokens;
    T *at = is_q   ? static_cast<T *>(h.q) + token * h.q_stride + index * q_step<H>(h)
            : is_v ? static_cast<T *>(h.v) + token * h.v_stride + head * size
                   : static_cast<T *>(h.k) + token * h.k_stride + head * size;
    Slice x(h);
    if (valid) x.load(at);
    x.norm(h, is_q ? h.q_gain : is_v ? gk_values{} : h.k_gain, is_v);
    if (!valid) return;
    if (!is_v && h.inv_freq) HeadRotation<H>(h, p.positions[token]).apply(x);
    if (!is_v || h.norms_v) x.store(at);
    int slot = is_q ? -1 : p.slots[token];
    if (slot >= 0) x.store(page_keys<T, H>(h, slot / GK_PAGE, head) + (is_v * GK_PAGE + slot % GK_PAGE) * size);
}

} // namespace

gk_status rope_store(gk_context *ctx, const gk_rope_store_params *p) {
    const gk_heads &h = p->heads;
    return with_heads(ctx, h, false, [&](auto element, auto head) {
        using H = decltype(head);
        const int64_t lanes = static_cast<int64_t>(p->tokens) * (h.q_heads + 2 * h.kv_heads) * H::D / 16;
        const dim3 grid(static_cast<unsigned>(ceil_div<int64_t>(lanes, THREADS)));
        return launch(ctx, rope_store_kernel<decltype(element), H>, {"rope_store", grid, THREADS}, *p);
    });
}

} // namespace gk
