// Fused decode attention: q/k norm, RoPE, the cache write, attention and the merge, in one launch.
//
// A block runs one gk_attention_item for one KV head. Its queries are the item's rows x the GQA heads,
// at most 64, in tiles of 16. Keys stream through shared memory a page per team at a time: a warp, or
// several for a wide head. Teams divide the query tiles among them, then the pages, and combine their results through
// shared memory. A row with several parts leaves them in global memory, and the block that finishes last merges them.
//
// Long contexts are bound by memory. Short ones are bound by one warp's chain of dependent reads and
// instructions, so addresses are worked out once, and in a step graph the reads start before the
// previous kernel has ended.
#include "cuda/ops.cuh"
#include "cuda/rope/rope.cuh"
#include "merge.cuh"
#include "softmax.cuh"

namespace gk {
namespace {

template <int D> constexpr int PAGE_BYTES = 2 * GK_PAGE *D * 2; // keys, then values

__device__ __forceinline__ int first_seen(const gk_decode_attention_params &p, const gk_row &row) {
    return p.window ? row.shared + row.own + 1 - p.window : 0;
}

// Without the pages that are behind the window of every live row.
__device__ __forceinline__ gk_attention_item trimmed(const gk_decode_attention_params &p, gk_attention_item item) {
    int floor = INT32_MAX;
    for (int row = threadIdx.x % WARP; row < item.rows; row += WARP) {
        if (p.rows[item.row + row].state == GK_ROW_LIVE) floor = min(floor, first_seen(p, p.rows[item.row + row]));
    }
    floor = max(0, warp_reduce(floor, [](int a, int b) { return min(a, b); }));
    const int behind = max(0, floor - item.shared_first), pages = behind < item.shared_keys ? behind / GK_PAGE : 0;
    item.shared_keys = behind < item.shared_keys ? item.shared_keys - pages * GK_PAGE : 0;
    item.shared_at += pages, item.shared_first += pages * GK_PAGE;
    const int own_pages = max(0, min(floor - p.rows[item.row].shared, item.own_end) - item.own_begin) / GK_PAGE;
    item.own_at += own_pages, item.own_begin += own_pages * GK_PAGE;
    return item;
}

// An item's keys as one list of pages: the shared ones, then the row's own.
struct Span {
    gk_attention_item item;
    int shared_pages, pages, own_keys;
    int new_page; // the last one, if the new token is in this span, or -1

    __device__ Span(const gk_attention_item &item_, int own, bool is_new) : item(item_) {
        own_keys = max(0, min(item.own_end, own + 1) - item.own_begin);
        shared_pages = ceil_div<unsigned>(item.shared_keys, GK_PAGE);
        pages = shared_pages + ceil_div<unsigned>(own_keys, GK_PAGE);
        new_page = is_new && item.own_begin <= own && own < item.own_end ? pages - 1 : -1;
    }

    // The page that is read in this turn.
    __device__ int at(int turn) const {
        return turn < item.own_lead                  ? shared_pages + turn
               : turn < item.own_lead + shared_pages ? turn - item.own_lead
                                                     : turn;
    }

    // GK_PAGE or more in a full page; 0 or less past the last page.
    __device__ int keys_from(int page) const {
        return page < shared_pages ? item.shared_keys - page * GK_PAGE : own_keys - (page - shared_pages) * GK_PAGE;
    }

    __device__ int position_of(int page, int shared) const {
        return page < shared_pages ? item.shared_first + page * GK_PAGE
                                   : shared + item.own_begin + (page - shared_pages) * GK_PAGE;
    }

    // Bounded by the item alone, so that this read needn't wait for the row's.
    __device__ int page_number(const int32_t *table, int page) const {
        int own_page = page - shared_pages;
        bool exists = own_page * GK_PAGE < item.own_end - item.own_begin;
        return exists ? table[own_page < 0 ? item.shared_at + page : item.own_at + own_page] : 0;
    }
};

// A slice of a page. Keys from `cached` on become zeros: unused cache may hold NaN, and the new key isn't there yet.
template <typename T, typename H>
__device__ __forceinline__ void fetch_page(uint32_t to, const T *from, int cached, int size, int slice,
                                           uint64_t policy) {
    constexpr int D = H::D / SLICES<H>, CHUNKS = D / 8, ROWS_AT_ONCE = WARP / CHUNKS;
    const unsigned lane = threadIdx.x % WARP;
    to += swizzled<D>(lane / CHUNKS, lane % CHUNKS),
        from += H::GENERAL ? lane / CHUNKS * size + slice * D + lane % CHUNKS * 8 : lane * 8;
    if (H::GENERAL && static_cast<int>(slice * D + lane % CHUNKS * 8) >= size) cached = 0;
    auto place = [&](int row) { return (to ^ (row % 8) << 4) + row * D * 2; };
    if (!H::GENERAL && cached >= GK_PAGE) {
#pragma unroll
        for (int row = 0; row < 2 * GK_PAGE; row += ROWS_AT_ONCE) copy16_async_with(policy, place(row), from + row * D);
    } else {
        cached -= lane / CHUNKS;
#pragma unroll
        for (int row = 0; row < 2 * GK_PAGE; row += ROWS_AT_ONCE) {
            copy16_async_with(policy, place(row), from + row * size, row % GK_PAGE < cached);
        }
    }
}

// Puts the rotated queries in `tile`, padded with zeros, and the new key and value in `fresh`. It waits for the
// previous kernel, once it has done all that needs nothing from it.
template <typename T, typename H, int THREADS>
__device__ __forceinline__ void prepare_inputs(char *tile, T *fresh, const gk_decode_attention_params &p,
                                               const Span &span, const Queries &queries, int padded) {
    using Slice = HeadSlice<T, H>;
    constexpr int D = H::D, STEP = THREADS / Slice::LANES;
    const gk_heads &h = p.heads;
    const int extra = span.new_page >= 0 ? 2 : 0; // the key and the value come first
    for (int i = queries.count * D / 8 + threadIdx.x; i < padded * D / 8; i += THREADS)
        reinterpret_cast<uint4 *>(tile)[i] = {};
#pragma unroll 1
    for (int first = -extra; first < queries.count; first += STEP) {
        const int query = first + threadIdx.x / Slice::LANES;
        const bool is_q = query >= 0, is_v = query == -1, valid = query < queries.count;
        const int64_t row = span.item.row + (is_q && valid ? queries.row_of(query) : 0);
        HeadRotation<H> rotation(h, p.rows[row].shared + p.rows[row].own);
        const int64_t stride = is_q ? h.q_stride : is_v ? h.v_stride : h.k_stride;
        const T *from = static_cast<const T *>(is_q   ? h.q
                                               : is_v ? h.v
                                                      : h.k) +
                        row * stride +
                        (is_q ? queries.head_of(query) * q_step<H>(h) : queries.kv_head * H::size(h.head_dim));
#pragma unroll
        for (int i = 0; i < 8; i++) keep(rotation.cosines[i], rotation.sines[i]);
        if (first == -extra) wait_previous_kernel(), release_next_kernel();
        Slice x(h);
        if (valid) x.load(from);
        if (h.q_gain.data || h.k_gain.data || (H::GENERAL && h.norms_v))
            x.norm(h, !valid || is_v ? gk_values{} : is_q ? h.q_gain : h.k_gain, is_v);
        if (h.inv_freq && !is_v) rotation.apply(x);
        if (!is_q) {
            x.store_padded(fresh + is_v * D);
        } else if (valid) {
            store8(reinterpret_cast<T *>(tile + swizzled<D>(query, x.low_at / 8)), x.low);
            store8(reinterpret_cast<T *>(tile + swizzled<D>(query, x.high_at / 8)), x.high);
        }
    }
}

template <typename T, typename H, int WARPS, int STAGES, int BLOCKS>
__global__ void __launch_bounds__(WARPS *WARP, BLOCKS)
    decode_attention_kernel(const gk_decode_attention_params p, const Grouping grouping, bool in_step) {
    constexpr int D = H::D / SLICES<H>, TEAMS = WARPS / SLICES<H>;
    constexpr int STAGE_BYTES = WARPS * PAGE_BYTES<D>, LAST_STAGE = (STAGES - 1) * STAGE_BYTES;
    __shared__ uint4 fresh[2 * H::D / 8];
    __shared__ RowParts row_parts[GK_TILE_QUERIES];
    char *shared = shared_memory();
    const uint32_t ring = shared_address(shared);
    const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, head = blockIdx.x;
    const int team = warp / SLICES<H>, slice = warp % SLICES<H>, index = blockIdx.z * gridDim.y + blockIdx.y;
    if (index >= p.item_count) return;

    // No kernel that may still run writes the rows or the items, nor, in a step graph, this layer's cache.
    gk_attention_item item = H::GENERAL ? trimmed(p, p.items[index]) : p.items[index];
    if (H::GENERAL || WARPS > 4) item.own_lead = 0; // a window may have cut it off, and a lone block only loses time
    const int own = p.rows[item.row].own, size = H::size(p.heads.head_dim);
    const Span span(item, own, !H::GENERAL || p.heads.k);
    int page_numbers = span.page_number(p.pages, span.at(lane * TEAMS + team)); // lane t: this team's page of tile t
    bool live = false;
#pragma unroll
    for (int row = lane; row < GK_TILE_QUERIES; row += WARP) {
        if (row >= item.rows) break;
        const gk_row &state = p.rows[item.row + row];
        live |= state.state == GK_ROW_LIVE;
        if (warp == 0) row_parts[row] = {state.first_part, state.parts, state.state == GK_ROW_LIVE};
    }
    if (!__any_sync(ALL_LANES, live)) return wait_previous_kernel(); // we mustn't end before it does
    if (!in_step) wait_previous_kernel(); // the caller or an earlier layer may have written the cache

    auto fetch = [&](int tile, int stage) {
        const int page = tile * TEAMS + team;
        if (page < span.pages) {
            if (tile % WARP == 0 && tile > 0) page_numbers = span.page_number(p.pages, span.at(page + lane * TEAMS));
            const T *from = page_keys<T, H>(p.heads, __shfl_sync(ALL_LANES, page_numbers, tile % WARP), head);
            fetch_page<T, H>(ring + stage + warp * PAGE_BYTES<D>, from,
                             span.keys_from(span.at(page)) - (page == span.new_page), size, slice,
                             item.lone || span.at(page) >= span.shared_pages ? evict_first() : evict_normally());
        }
        commit_copies();
    };
#pragma unroll 1
    for (int tile = 0; tile < STAGES - 1; tile++) fetch(tile, tile * STAGE_BYTES);

    // The queries borrow the last stage.
    const Queries queries = {grouping, item.rows * grouping.size, head};
    const int tile_bits = queries.count <= TILE_ROWS ? 0 : queries.count <= 2 * TILE_ROWS ? 1 : 2;
    prepare_inputs<T, H, WARPS * WARP>(shared + LAST_STAGE, reinterpret_cast<T *>(fresh), p, span, queries,
                                       TILE_ROWS << tile_bits);
    __syncthreads();
    WarpAttention<T, H, WARPS> attention;
    const int first_query = (team & ((1 << tile_bits) - 1)) * TILE_ROWS;
    attention.load_queries(ring + LAST_STAGE, first_query);
    const int own_first = H::GENERAL ? p.rows[item.row].shared : 0;
#pragma unroll
    for (int r = 0; H::GENERAL && r < 2; r++) {
        const int query = min(first_query + lane / 4 + 8 * r, queries.count - 1);
        attention.floors[r] = first_seen(p, p.rows[item.row + queries.row_of(query)]);
    }

    __syncthreads();
    fetch(STAGES - 1, LAST_STAGE);

    // With one tile of queries, a warp reads only what it has fetched itself.
    auto meet_readers = [&] { tile_bits == 0 ? __syncwarp() : __syncthreads(); };
    for (int tile = 0, stage = 0; tile * TEAMS < span.pages; tile++) {
        wait_copies<STAGES - 1>();
        if (tile * TEAMS + team == span.new_page) {
            // No later page is fetched, so page_numbers still covers this tile.
            T *page = page_keys<T, H>(p.heads, __shfl_sync(ALL_LANES, page_numbers, tile % WARP), head);
            __syncwarp(); // every lane's zeros have landed where the new key goes
            const int is_value = lane / (D / 8), chunk = lane % (D / 8), column = slice * D + chunk * 8;
            if (is_value < 2 && column < size) {
                const int row = is_value * GK_PAGE + own % GK_PAGE;
                const uint4 x = fresh[(is_value * H::D + column) / 8];
                *reinterpret_cast<uint4 *>(shared + stage + warp * PAGE_BYTES<D> + swizzled<D>(row, chunk)) = x;
                *reinterpret_cast<uint4 *>(page + row * size + column) = x;
            }
        }
        meet_readers();
#pragma unroll 1
        for (int i = team >> tile_bits; i < min(TEAMS, span.pages - tile * TEAMS); i += TEAMS >> tile_bits) {
            attention.attend(ring + stage + (i * SLICES<H> + slice) * PAGE_BYTES<D>,
                             span.keys_from(span.at(tile * TEAMS + i)), span.position_of(tile * TEAMS + i, own_first),
                             p.scale * LOG2_E);
        }
        // racecheck tells barriers apart by their count, so a team with no page left meets all the same.
        if (SLICES<H> != 1 && tile_bits == 0 && tile * TEAMS + team >= span.pages) attention.meet_team();
        meet_readers();
        fetch(tile + STAGES, stage);
        stage = stage == LAST_STAGE ? 0 : stage + STAGE_BYTES;
    }

    __syncthreads(); // the ring is free: every copy has been waited for and read
    float *results = reinterpret_cast<float *>(shared);
    attention.store(results + team * TILE_ROWS * RESULT_WIDTH<H::D>);
    __syncthreads();
    write_results<T, H, WARPS>(p, item, queries, row_parts, results, TILE_ROWS << tile_bits);
}

template <typename T, typename H, int WARPS, int STAGES, int BLOCKS>
gk_status launch_shape(gk_context *ctx, const gk_decode_attention_params &p) {
    constexpr int D = H::D / SLICES<H>, QUERIES = GK_TILE_QUERIES / SLICES<H>;
    if (p.heads.q_heads / p.heads.kv_heads > QUERIES) {
        return gk_fail(ctx, GK_UNSUPPORTED,
                       "more than %d query heads of this size to a KV head are not supported on a GPU", QUERIES);
    }
    constexpr int SHARED_BYTES = STAGES * WARPS * PAGE_BYTES<D>, MOST_Y = 65535;
    static_assert(SHARED_BYTES >= WARPS * TILE_ROWS * RESULT_WIDTH<D> * 4);
    dim3 grid(p.heads.kv_heads, min(p.item_count, MOST_Y), ceil_div(p.item_count, MOST_Y));
    return launch(ctx, decode_attention_kernel<T, H, WARPS, STAGES, BLOCKS>,
                  {"decode_attention", grid, WARPS * WARP, SHARED_BYTES, true}, p,
                  Grouping(p.heads.q_heads / p.heads.kv_heads), ctx->capturing && p.heads.k);
}

} // namespace

gk_status decode_attention(gk_context *ctx, const gk_decode_attention_params *p) {
    // Memory is kept busiest if all blocks run at once. A lone one needs more warps, and a ring of the most that sm_86
    // has. Four to a multiprocessor, or many short ones, need fewer.
    const int64_t each = ceil_div<int64_t>(static_cast<int64_t>(p->busy_items) * p->heads.kv_heads, ctx->processors);
    return with_heads(ctx, p->heads, p->window > 0 || !p->heads.k, [&](auto element, auto head) {
        using T = decltype(element);
        using H = decltype(head);
        if constexpr (H::D == 64) {
            if (each <= 1) return launch_shape<T, H, 8, 3, 2>(ctx, *p);
            return p->narrow && each > 4 ? launch_shape<T, H, 2, 3, 8>(ctx, *p) : launch_shape<T, H, 4, 3, 4>(ctx, *p);
        } else {
            if constexpr (!H::GENERAL) {
                if (p->narrow && each == 4) return launch_shape<T, H, 2, 3, 4>(ctx, *p);
            }
            if constexpr (H::D < GK_MAX_HEAD_DIM) {
                if (each <= (ctx->shared_bytes >= 200 << 10 ? 2 : 1)) return launch_shape<T, H, 4, 3, 2>(ctx, *p);
            }
            return launch_shape<T, H, 4, 2, 3>(ctx, *p);
        }
    });
}

} // namespace gk
