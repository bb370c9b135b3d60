// Fused decode attention: q/k norm, RoPE, the cache write, attention and the merge, in one launch.
//
// A block runs one gk_attention_item for one KV head. Its queries are the item's rows x the GQA heads,
// at most 64, in tiles of 16. Keys stream through shared memory four pages at a time, each warp
// fetching one. Warps divide the query tiles among them, and the pages when there are fewer than four
// tiles, and combine their results through shared memory. A row with several parts leaves them in
// global memory, and the block that finishes last merges them.
//
// Long contexts are bound by memory. Short ones are bound by three dependent reads (item, page
// numbers, keys), so in a step graph these start before the previous kernel has ended.
#include "ops.cuh"
#include "rope.cuh"

namespace gk {
namespace {

constexpr int WARPS = 4, THREADS = WARPS * WARP;
constexpr int TILE_ROWS = 16; // queries in one MMA
static_assert(WARPS * TILE_ROWS == GK_TILE_QUERIES && GK_PAGE == 16);

template <int D> constexpr int PAGE_BYTES = 2 * GK_PAGE *D * 2; // keys, then values
template <int D> constexpr int STAGE_BYTES = WARPS *PAGE_BYTES<D>;
template <int D> constexpr int RESULT_WIDTH = D + 4; // floats: the sums, then the maximum and the total

// An item's keys as one list of pages: the shared ones, then the row's own.
struct Span {
    gk_attention_item item;
    int shared_pages, pages, own_keys;
    int new_page; // the last one, if the new token is in this span, or -1

    __device__ Span(const gk_attention_item &item_, int own) : item(item_) {
        own_keys = max(0, min(item.own_end, own + 1) - item.own_begin);
        shared_pages = ceil_div<int>(item.shared_keys, GK_PAGE);
        pages = shared_pages + ceil_div<int>(own_keys, GK_PAGE);
        new_page = item.own_begin <= own && own < item.own_end ? pages - 1 : -1;
    }

    __device__ int keys_in(int page) const {
        return min(GK_PAGE, page < shared_pages ? item.shared_keys - page * GK_PAGE
                                                : own_keys - (page - shared_pages) * GK_PAGE);
    }

    // Bounded by the item alone, so that this read needn't wait for the row's.
    __device__ int page_number(const int32_t *table, int page) const {
        if (page < shared_pages) return table[item.shared_at + page];
        page -= shared_pages;
        return page * GK_PAGE < item.own_end - item.own_begin ? table[item.own_at + page] : 0;
    }
};

// Keys from `cached` on become zeros: unused cache may hold NaN, and the new key isn't there yet.
template <typename T, int D> __device__ __forceinline__ void fetch_page(uint32_t to, const T *from, int cached) {
    constexpr int CHUNKS = D / 8;
#pragma unroll
    for (int i = 0; i < 2 * GK_PAGE * CHUNKS / WARP; i++) {
        int index = i * WARP + threadIdx.x % WARP, row = index / CHUNKS;
        copy16_async(to + swizzled<D>(row, index % CHUNKS), from + index * 8, row % GK_PAGE < cached);
    }
}

// Puts the rotated queries in `tile`, padded with zeros, and the new key and value in `fresh` and the cache.
template <typename T, int D>
__device__ __forceinline__ void prepare_inputs(char *tile, T *fresh, const gk_decode_attention_params &p,
                                               const Span &span, int head, int padded) {
    using Slice = HeadSlice<T, D>;
    const gk_heads &h = p.heads;
    const int group = h.q_heads / h.kv_heads, queries = span.item.rows * group;
    const int extra = span.new_page >= 0 ? 2 : 0; // the key and the value come first
    for (int first = 0; first < extra + padded; first += THREADS / Slice::LANES) {
        const int index = first + threadIdx.x / Slice::LANES, query = index - extra;
        const bool is_q = query >= 0, is_v = !is_q && index == 1, valid = query < queries;
        const int64_t row = span.item.row + (is_q && valid ? query / group : 0);
        const int own = p.rows[row].own, position = p.rows[row].shared + own;
        Slice x;
        if (valid) {
            x.load(is_q   ? static_cast<T *>(h.q) + row * h.q_stride + (head * group + query % group) * D
                   : is_v ? static_cast<T *>(h.v) + row * h.v_stride + head * D
                          : static_cast<T *>(h.k) + row * h.k_stride + head * D);
        }
        if (h.q_gain || h.k_gain) x.norm(!valid || is_v ? nullptr : is_q ? h.q_gain : h.k_gain, h.eps);
        if (valid && !is_v) x.rotate(h, position);
        if (!is_q) {
            x.store(fresh + is_v * D);
            x.store(page_keys<T, D>(h, span.page_number(p.pages, span.new_page), head) +
                    (is_v * GK_PAGE + own % GK_PAGE) * D);
        } else if (query < padded) {
            store8(reinterpret_cast<T *>(tile + swizzled<D>(query, x.part)), x.low);
            store8(reinterpret_cast<T *>(tile + swizzled<D>(query, x.part + Slice::LANES)), x.high);
        }
    }
}

// One warp's online softmax for 16 queries, in base 2. A lane has rows lane / 4 and lane / 4 + 8.
template <typename T, int D> struct WarpAttention {
    uint32_t q[D / 16][4];
    float sums[D / 8][4] = {}, best[2] = {-INFINITY, -INFINITY}, total[2] = {};
    const int lane = threadIdx.x % WARP;

    __device__ __forceinline__ void load_queries(uint32_t tile, int first) {
#pragma unroll
        for (int k = 0; k < D / 16; k++) load_matrices(q[k], tile + swizzled<D>(first + lane % 16, 2 * k + lane / 16));
    }

    __device__ __forceinline__ void attend(uint32_t page, int keys, float scale) {
        float s[2][4] = {};
#pragma unroll
        for (int k = 0; k < D / 16; k++) {
            uint32_t b[4];
            load_matrices(b, page + swizzled<D>(lane % 8 + lane / 16 * 8, 2 * k + lane / 8 % 2));
            mma_16x8x16<T>(s[0], q[k], b[0], b[1]);
            mma_16x8x16<T>(s[1], q[k], b[2], b[3]);
        }
        uint32_t weights[4];
        float decay[2];
#pragma unroll
        for (int r = 0; r < 2; r++) {
            float x[4], top = best[r];
#pragma unroll
            for (int i = 0; i < 4; i++) {
                x[i] = i / 2 * 8 + lane % 4 * 2 + i % 2 < keys ? s[i / 2][2 * r + i % 2] * scale : -INFINITY;
                top = fmaxf(top, x[i]);
            }
            top = warp_reduce<4>(top, Max{});
            decay[r] = exp2_approx(best[r] - top);
            best[r] = top;
#pragma unroll
            for (int i = 0; i < 4; i++) x[i] = exp2_approx(x[i] - top);
            total[r] = total[r] * decay[r] + (x[0] + x[1]) + (x[2] + x[3]);
            weights[r] = pack2<T>(x[0], x[1]), weights[r + 2] = pack2<T>(x[2], x[3]);
        }
#pragma unroll
        for (int n = 0; n < D / 8; n += 2) {
            uint32_t b[4];
            load_matrices_transposed(b, page + swizzled<D>(GK_PAGE + lane % 16, n + lane / 16));
#pragma unroll
            for (int i = 0; i < 4; i++) sums[n][i] *= decay[i / 2], sums[n + 1][i] *= decay[i / 2];
            mma_16x8x16<T>(sums[n], weights, b[0], b[1]);
            mma_16x8x16<T>(sums[n + 1], weights, b[2], b[3]);
        }
    }

    // To [16, RESULT_WIDTH].
    __device__ __forceinline__ void store(float *results) const {
#pragma unroll
        for (int r = 0; r < 2; r++) {
            float *row = results + (lane / 4 + 8 * r) * RESULT_WIDTH<D>, sum = warp_reduce<4>(total[r], Sum{});
#pragma unroll
            for (int n = 0; n < D / 8; n++) {
                *reinterpret_cast<float2 *>(row + n * 8 + lane % 4 * 2) =
                    make_float2(sums[n][2 * r], sums[n][2 * r + 1]);
            }
            if (lane % 4 == 0) *reinterpret_cast<float2 *>(row + D) = make_float2(best[r], sum);
        }
    }
};

// Four columns of one query's unnormalised result.
struct Partial {
    float4 sums = {0, 0, 0, 0};
    float best = -INFINITY, total = 0;

    __device__ __forceinline__ void add(float4 other, float2 best_and_total) {
        float top = fmaxf(best, best_and_total.x), base = top == -INFINITY ? 0 : top; // a part may have no keys
        float a = exp2_approx(best - base), b = exp2_approx(best_and_total.x - base);
        sums = make_float4(sums.x * a + other.x * b, sums.y * a + other.y * b, sums.z * a + other.z * b,
                           sums.w * a + other.w * b);
        total = total * a + best_and_total.y * b;
        best = top;
    }

    template <typename T> __device__ __forceinline__ void finish(T *out) const {
        float scale = 1 / total;
        *reinterpret_cast<uint2 *>(out) =
            make_uint2(pack2<T>(sums.x * scale, sums.y * scale), pack2<T>(sums.z * scale, sums.w * scale));
    }
};

// Combines the warps' results, and then the parts of each row that this block is the last to reach.
template <typename T, int D>
__device__ __forceinline__ void write_results(const gk_decode_attention_params &p, const gk_attention_item &item,
                                              int head, const float *results, int query_tiles) {
    constexpr int COLUMNS = D / 4, WIDTH = RESULT_WIDTH<D>;
    static_assert(WIDTH == D + GK_PARTIAL_TAIL);
    __shared__ bool merges[GK_TILE_QUERIES];
    const int q_heads = p.heads.q_heads, group = q_heads / p.heads.kv_heads, column = threadIdx.x % COLUMNS * 4;
    const gk_row *rows = p.rows + item.row;
    auto out_of = [&](int query) {
        int64_t row = item.row + query / group;
        return static_cast<T *>(p.out) + (row * q_heads + head * group + query % group) * D + column;
    };
    auto part_of = [&](int query, int part) {
        int64_t slot = rows[query / group].first_part + part;
        return p.partials + (slot * q_heads + head * group + query % group) * WIDTH;
    };

    // A row with one part has only its own item, so one row speaks for all of them.
    const bool whole = rows[0].parts == 1;
    for (int query = threadIdx.x / COLUMNS; query < item.rows * group; query += THREADS / COLUMNS) {
        Partial partial;
        for (int row = query; row < GK_TILE_QUERIES; row += query_tiles * TILE_ROWS) {
            const float *from = results + row * WIDTH;
            partial.add(*reinterpret_cast<const float4 *>(from + column), *reinterpret_cast<const float2 *>(from + D));
        }
        if (whole) {
            partial.finish(out_of(query));
        } else {
            float *to = part_of(query, item.part);
            *reinterpret_cast<float4 *>(to + column) = partial.sums;
            if (column == 0) *reinterpret_cast<float2 *>(to + D) = make_float2(partial.best, partial.total);
        }
    }
    if (whole) return;

    // Each block publishes its part before it takes a ticket, so the last ticket sees them all.
    __threadfence();
    __syncthreads();
    if (static_cast<int>(threadIdx.x) < item.rows) {
        const gk_row &row = rows[threadIdx.x];
        uint32_t last = row.parts - 1, *ticket = p.tickets + (item.row + threadIdx.x) * p.heads.kv_heads + head;
        merges[threadIdx.x] = row.state == GK_ROW_LIVE && atomicInc(ticket, last) == last; // wraps to zero
        __threadfence();
    }
    __syncthreads();
    for (int query = threadIdx.x / COLUMNS; query < item.rows * group; query += THREADS / COLUMNS) {
        if (!merges[query / group]) continue;
        const float *from = part_of(query, 0);
        Partial partial;
#pragma unroll 4
        for (int part = rows[query / group].parts; part > 0; part--, from += q_heads * WIDTH) {
            partial.add(__ldcg(reinterpret_cast<const float4 *>(from + column)),
                        __ldcg(reinterpret_cast<const float2 *>(from + D)));
        }
        partial.finish(out_of(query));
    }
}

template <typename T, int D, int STAGES>
__global__ void __launch_bounds__(THREADS, D == 64 ? 4 : 3)
    decode_attention_kernel(const gk_decode_attention_params p) {
    __shared__ uint4 fresh[2 * D / 8];
    char *shared = shared_memory();
    const uint32_t ring = shared_address(shared);
    const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, head = blockIdx.x % p.heads.kv_heads;

    // Rows, items and this layer's cache were last written before this step began.
    const gk_attention_item item = p.items[blockIdx.x / p.heads.kv_heads];
    const int own = p.rows[item.row].own;
    const Span span(item, own);
    int page_numbers = span.page_number(p.pages, lane * WARPS + warp); // lane t: this warp's page of tile t
    bool live = false;
    for (int row = lane; row < item.rows; row += WARP) live |= p.rows[item.row + row].state == GK_ROW_LIVE;
    if (!__any_sync(ALL_LANES, live)) return wait_previous_kernel(); // we mustn't end before it does

    auto stage_of = [&](int tile) { return tile % STAGES * STAGE_BYTES<D>; };
    auto fetch = [&](int tile) {
        if (tile % WARP == 0 && tile > 0) page_numbers = span.page_number(p.pages, (tile + lane) * WARPS + warp);
        int page = tile * WARPS + warp, number = __shfl_sync(ALL_LANES, page_numbers, tile % WARP);
        if (page < span.pages) {
            fetch_page<T, D>(ring + stage_of(tile) + warp * PAGE_BYTES<D>, page_keys<T, D>(p.heads, number, head),
                             span.keys_in(page) - (page == span.new_page));
        }
        commit_copies();
    };
#pragma unroll
    for (int tile = 0; tile < STAGES - 1; tile++) fetch(tile);
    wait_previous_kernel();
    release_next_kernel();

    // The queries borrow the last stage, which is first filled after the loop's first barrier.
    const int queries = item.rows * (p.heads.q_heads / p.heads.kv_heads);
    const int query_tiles = queries <= TILE_ROWS ? 1 : queries <= 2 * TILE_ROWS ? 2 : 4;
    prepare_inputs<T, D>(shared + stage_of(STAGES - 1), reinterpret_cast<T *>(fresh), p, span, head,
                         query_tiles * TILE_ROWS);
    __syncthreads();
    WarpAttention<T, D> attention;
    attention.load_queries(ring + stage_of(STAGES - 1), warp % query_tiles * TILE_ROWS);

    for (int tile = 0; tile * WARPS < span.pages; tile++) {
        wait_copies<STAGES - 2>();
        if (tile * WARPS + warp == span.new_page) {
            __syncwarp(); // every lane's zeros have landed where the new key goes
            char *page = shared + stage_of(tile) + warp * PAGE_BYTES<D>;
            if (lane < 2 * D / 8) {
                *reinterpret_cast<uint4 *>(
                    page + swizzled<D>(lane / (D / 8) * GK_PAGE + own % GK_PAGE, lane % (D / 8))) = fresh[lane];
            }
        }
        __syncthreads(); // this tile is whole, and no warp still reads the stage that is refilled next
        fetch(tile + STAGES - 1);
        for (int i = warp / query_tiles; i < WARPS && tile * WARPS + i < span.pages; i += WARPS / query_tiles) {
            attention.attend(ring + stage_of(tile) + i * PAGE_BYTES<D>, span.keys_in(tile * WARPS + i),
                             p.scale * LOG2_E);
        }
    }

    __syncthreads(); // the ring is free: every copy has been waited for and read
    float *results = reinterpret_cast<float *>(shared);
    attention.store(results + warp * TILE_ROWS * RESULT_WIDTH<D>);
    __syncthreads();
    write_results<T, D>(p, item, head, results, query_tiles);
}

template <typename T, int D, int STAGES> gk_status launch_stages(gk_context *ctx, const gk_decode_attention_params &p) {
    static_assert(STAGES * STAGE_BYTES<D> >= GK_TILE_QUERIES * RESULT_WIDTH<D> * 4);
    dim3 grid(p.item_count * p.heads.kv_heads);
    return launch(ctx, decode_attention_kernel<T, D, STAGES>,
                  {"decode_attention", grid, THREADS, STAGES * STAGE_BYTES<D>, true}, p);
}

} // namespace

gk_status decode_attention(gk_context *ctx, const gk_decode_attention_params *p) {
    // With blocks to spare, several to a multiprocessor hide latency. With few, each needs a deep ring.
    bool few = p->item_count * p->heads.kv_heads <= 2 * ctx->processors;
    if (getenv("GK_FEW")) few = atoi(getenv("GK_FEW")); // TUNE
    return with_dtype_and_head(p->heads.dtype, p->heads.head_dim, [&](auto element, auto size) {
        using T = decltype(element);
        constexpr int D = size.value, DEEP = (96 << 10) / STAGE_BYTES<D>, SHALLOW = D == 64 ? 3 : 2;
        return few ? launch_stages<T, D, DEEP>(ctx, *p) : launch_stages<T, D, SHALLOW>(ctx, *p);
    });
}

} // namespace gk
