// The end of a decode attention block: it combines its warps' results, and merges a row's parts.
#pragma once

#include "softmax.cuh"

namespace gk {

// Query heads to a KV head. Dividing by it is a multiplication, exact for a block's 64 queries.
struct Grouping {
    int size, inverse;
    explicit Grouping(int size_) : size(size_), inverse(ceil_div(1 << 16, size_)) {}
};

// A block's queries: its rows, times the query heads of one KV head.
struct Queries {
    Grouping grouping;
    int count, kv_head;

    __device__ int row_of(int query) const { return query * grouping.inverse >> 16; }
    __device__ int head_of(int query) const { return (kv_head - row_of(query)) * grouping.size + query; }
};

struct RowParts {
    int first, count;
    bool merge; // at first whether the row is live; then whether its merge falls to this block
};

// Four columns of one query's unnormalised result.
struct Partial {
    float4 sums = {0, 0, 0, 0};
    float2 weight = {-INFINITY, 0}; // base and total

    // Adds read(0) ... read(count - 1), count <= MOST, with all the reads in flight together.
    template <int MOST, typename Read> __device__ __forceinline__ void add(int count, Read read) {
        Partial others[MOST];
        float top = weight.x;
#pragma unroll
        for (int i = 0; i < MOST; i++) {
            if (i < count) others[i] = read(i);
        }
#pragma unroll
        for (const Partial &other : others) top = fmaxf(top, other.weight.x);
        const float base = top == -INFINITY ? 0 : top, kept = exp2_approx(weight.x - base); // a part may have no keys
        sums = make_float4(sums.x * kept, sums.y * kept, sums.z * kept, sums.w * kept);
        weight = make_float2(top, weight.y * kept);
#pragma unroll
        for (const Partial &other : others) {
            const float scale = exp2_approx(other.weight.x - base);
            sums.x += other.sums.x * scale, sums.y += other.sums.y * scale;
            sums.z += other.sums.z * scale, sums.w += other.sums.w * scale;
            weight.y += other.weight.y * scale;
        }
    }

    template <typename T> __device__ __forceinline__ void finish(T *out) const {
        const float greatest = exp2_approx(weight.x - ceilf(weight.x));
        const float scale = __fdividef(greatest, weight.y * greatest + rounding_of<T>(greatest));
        *reinterpret_cast<uint2 *>(out) =
            make_uint2(pack2<T>(sums.x * scale, sums.y * scale), pack2<T>(sums.z * scale, sums.w * scale));
    }
};

// `results` is [TEAMS * TILE_ROWS, RESULT_WIDTH], in which a query recurs every `period` rows.
template <typename T, typename H, int WARPS>
__device__ __forceinline__ void write_results(const gk_decode_attention_params &p, const gk_attention_item &item,
                                              const Queries &queries, RowParts *rows, const float *results,
                                              int period) {
    constexpr int D = H::D, COLUMNS = D / 4, WIDTH = RESULT_WIDTH<D>, STEP = WARPS * WARP / COLUMNS;
    constexpr int TEAMS = WARPS / SLICES<H>;
    constexpr int PARTS_AT_ONCE = 10; // as many as registers allow
    const int q_heads = p.heads.q_heads, column = threadIdx.x % COLUMNS * 4, size = H::size(p.heads.head_dim);
    const int first = !H::GENERAL || column < size ? threadIdx.x / COLUMNS : GK_TILE_QUERIES,
              part_width = size + GK_PARTIAL_TAIL;
    auto out_of = [&](int query) {
        int64_t row = item.row + queries.row_of(query);
        return static_cast<T *>(p.out) + (row * q_heads + queries.head_of(query)) * size + column;
    };
    auto part_of = [&](int query, int part) {
        int64_t slot = rows[queries.row_of(query)].first + part;
        return p.partials + (slot * q_heads + queries.head_of(query)) * part_width;
    };

    // A row with one part has only its own item, so one row speaks for all of them.
    const bool whole = rows[0].count == 1;
    // A row's last part usually finds the others done, and then needs no fence and no ticket.
    uint32_t *ticket = p.tickets + static_cast<int64_t>(item.row + threadIdx.x) * p.heads.kv_heads + queries.kv_head;
    const bool is_last =
        threadIdx.x == 0 && !whole && item.part + 1 == rows[0].count && load_acquire(ticket) == item.part;
    auto combine = [&](auto copies) {
#pragma unroll 1
        for (int query = first; query < queries.count; query += STEP) {
            Partial partial;
            partial.template add<copies.value>(copies.value, [&](int i) {
                const float *from = results + (query + i * (TEAMS * TILE_ROWS / copies.value)) * WIDTH;
                return Partial{*reinterpret_cast<const float4 *>(from + column),
                               *reinterpret_cast<const float2 *>(from + D)};
            });
            if (whole) {
                partial.finish(out_of(query));
            } else {
                float *to = part_of(query, item.part);
                *reinterpret_cast<float4 *>(to + column) = partial.sums;
                if (column == 0) *reinterpret_cast<float2 *>(to + size) = partial.weight;
            }
        }
    };
    if (period == TILE_ROWS) {
        combine(std::integral_constant<int, TEAMS>{});
    } else if (period == 2 * TILE_ROWS) {
        if constexpr (TEAMS >= 2) combine(std::integral_constant<int, TEAMS / 2>{});
    } else if constexpr (TEAMS >= 4) {
        combine(std::integral_constant<int, TEAMS / 4>{});
    }
    if (whole) return;

    // The barrier and the first fence publish the block's part before its ticket, so the last ticket sees them all.
    __syncthreads();
    if (is_last) {
        *ticket = 0;
    } else if (static_cast<int>(threadIdx.x) < item.rows && rows[threadIdx.x].merge) {
        const uint32_t last = rows[threadIdx.x].count - 1;
        __threadfence();
        rows[threadIdx.x].merge = atomicInc(ticket, last) == last; // wraps to zero
        if (rows[threadIdx.x].merge) __threadfence();
    }
    __syncthreads();
#pragma unroll 1
    for (int query = first; query < queries.count; query += STEP) {
        const RowParts row = rows[queries.row_of(query)];
        if (!row.merge) continue;
        Partial partial;
        auto add_parts = [&](auto most, int part) {
            const float *from = part_of(query, part);
            partial.template add<most.value>(row.count - part, [&](int i) {
                const float *at = from + i * q_heads * part_width;
                return Partial{__ldcg(reinterpret_cast<const float4 *>(at + column)),
                               __ldcg(reinterpret_cast<const float2 *>(at + size))};
            });
        };
        if (row.count <= 3) {
            add_parts(std::integral_constant<int, 3>{}, 0);
        } else {
#pragma unroll 1
            for (int part = 0; part < row.count; part += PARTS_AT_ONCE)
                add_parts(std::integral_constant<int, PARTS_AT_ONCE>{}, part);
        }
        partial.finish(out_of(query));
    }
}

} // namespace gk
