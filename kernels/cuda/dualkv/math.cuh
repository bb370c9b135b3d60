// The arithmetic that both DualKV paths do between their products.
//
// mma.sync and wgmma give a warp its 16 rows of a result in the same form, x[N][4]: lane l holds
// x[n][2 * half + e] for row l / 4 + 8 * half and column 8 * n + 2 * (l % 4) + e.
#pragma once

#include "dualkv.cuh"

namespace gk::dualkv {

__device__ __forceinline__ int lane_index() { return static_cast<int>(threadIdx.x % WARP); }
__device__ __forceinline__ int lane_row(int half) { return lane_index() / 4 + 8 * half; }
__device__ __forceinline__ int lane_column() { return 2 * (lane_index() % 4); }

template <typename T> __device__ __forceinline__ T *row_of(const gk_strided &x, int token, int head) {
    return static_cast<T *>(x.data) + token * x.token_stride + head * x.head_stride;
}

// Rounds a result to the left operand of the next product, 16 columns at a time.
template <typename T, int N>
__device__ __forceinline__ void to_operand(uint32_t (&a)[N / 2][4], const float (&x)[N][4]) {
#pragma unroll
    for (int n = 0; n < N; n++) {
        a[n / 2][n % 2 * 2] = pack2<T>(x[n][0], x[n][1]);
        a[n / 2][n % 2 * 2 + 1] = pack2<T>(x[n][2], x[n][3]);
    }
}

// Scales, rounds and writes one of a lane's two rows. Neighbours trade halves to fill 32-byte sectors.
// Columns from `size` on are padding.
template <typename T, int N>
__device__ __forceinline__ void store_row(T *row, bool valid, const float (&x)[N][4], int half, float scale,
                                          int size = 8 * N) {
    int odd = lane_index() & 1;
    uint2 bits[N / 2];
#pragma unroll
    for (int n = 0; n < N; n += 2) {
        uint32_t left = pack2<T>(x[n][2 * half] * scale, x[n][2 * half + 1] * scale);
        uint32_t right = pack2<T>(x[n + 1][2 * half] * scale, x[n + 1][2 * half + 1] * scale);
        uint32_t traded = __shfl_xor_sync(ALL_LANES, odd ? left : right, 1);
        bits[n / 2] = odd ? make_uint2(traded, right) : make_uint2(left, traded);
    }
    if (!valid) return;
    auto *to = reinterpret_cast<uint2 *>(row + 8 * odd + 2 * (lane_index() & 2));
#pragma unroll
    for (int n = 0; n < N / 2; n++) {
        if (16 * n < size) to[4 * n] = bits[n];
    }
}

// ---- Forward ----

struct Item {
    QueryTile tile;
    int head, kv_head; // `head` is the first of the pack
};

__device__ __forceinline__ Item find_item(const gk_dualkv_params &p, const ForwardPlan &plan, int index) {
    int turn = index / plan.packs_together;
    int pack = turn / plan.tile_count * plan.packs_together + index % plan.packs_together;
    int head = pack * plan.packed_heads;
    return {plan.tiles.data[turn % plan.tile_count], head, head / (p.q_heads / p.kv_heads)};
}

// Drops one step's keys from the front of a chain of spans.
template <int KEYS> __device__ __forceinline__ void advance(Span &keys, const Span *spans) {
    keys.begin += KEYS;
    if (keys.begin >= keys.end && keys.next >= 0) keys = spans[keys.next];
}

__device__ __forceinline__ int token_of_row(const ForwardPlan &plan, int row) { return row * plan.row_to_token >> 16; }

// Column 0 is key `begin`. Hides the keys from `end` on, and those after each row's token.
template <int N>
__device__ __forceinline__ void mask(float (&s)[N][4], const ForwardPlan &plan, int first_token, int warp_row,
                                     int begin, int end) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
        int token = first_token + token_of_row(plan, warp_row + lane_row(half));
        int visible = min(end, token + 1) - begin - lane_column();
#pragma unroll
        for (int i = 0; i < 2 * N; i++) {
            if (i / 2 * 8 + i % 2 >= visible) s[i / 2][2 * half + i % 2] = -INFINITY;
        }
    }
}

// Hides the keys that each row's window has left behind. `last_hidden` is the last such column for the tile's first
// token.
template <int N>
__device__ __forceinline__ void mask_behind(float (&s)[N][4], const ForwardPlan &plan, int warp_row, int last_hidden) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const int hidden = last_hidden + token_of_row(plan, warp_row + lane_row(half)) - lane_column();
#pragma unroll
        for (int i = 0; i < 2 * N; i++) {
            if (i / 2 * 8 + i % 2 <= hidden) s[i / 2][2 * half + i % 2] = -INFINITY;
        }
    }
}

// The running softmax of a lane's two rows. Without a window, a row sees the first key of its first step, so its
// maximum is finite from then on. With one, it must start finite.
struct Softmax {
    float top[2] = {-INFINITY, -INFINITY}; // the greatest score so far, unscaled
    float sum[2] = {0, 0};                 // over this lane's columns

    // Turns scores into weights, and gives the factors that bring earlier sums to the new maximum.
    template <int N> __device__ __forceinline__ void weigh(float (&s)[N][4], float (&factor)[2], float scale2) {
        float base[2];
#pragma unroll
        for (int half = 0; half < 2; half++) {
            float even = s[0][2 * half], odd = s[0][2 * half + 1];
#pragma unroll
            for (int n = 1; n < N; n++) even = fmaxf(even, s[n][2 * half]), odd = fmaxf(odd, s[n][2 * half + 1]);
            const float last = ceilf(top[half] * scale2);
            top[half] = fmaxf(top[half], warp_reduce<4>(fmaxf(even, odd), Max{}));
            base[half] = ceilf(top[half] * scale2); // see rounding_of()
            factor[half] = exp2_approx(last - base[half]);
            sum[half] *= factor[half];
        }
#pragma unroll
        for (int i = 0; i < 4 * N; i++) {
            float &x = s[i / 4][i % 4];
            x = exp2_approx(fmaf(x, scale2, -base[i % 4 / 2]));
            sum[i % 4 / 2] += x;
        }
    }

    template <typename T, int N>
    __device__ __forceinline__ void store(const gk_dualkv_params &p, const ForwardPlan &plan, const Item &item,
                                          int warp_row, const float (&out)[N][4], int size = 8 * N,
                                          int first = 0) const {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const float total = warp_reduce<4>(sum[half], Sum{}), scale2 = p.scale * LOG2_E,
                        base = ceilf(top[half] * scale2);
            const float rounded = total + rounding_of<T>(exp2_approx(fmaf(top[half], scale2, -base)));
            int row = warp_row + lane_row(half), token = item.tile.first + token_of_row(plan, row);
            int head = item.head + row - token_of_row(plan, row) * plan.packed_heads;
            bool valid = token < item.tile.keys.end;
            store_row(row_of<T>(p.out, token, head) + first, valid, out, half, __fdividef(1, rounded), size - first);
            if (valid && p.lse != nullptr && first + lane_column() == 0) {
                p.lse[static_cast<int64_t>(head) * p.tokens + token] = (base + __log2f(total)) * (1 / LOG2_E);
            }
        }
    }
};

template <int N> __device__ __forceinline__ void rescale(float (&x)[N][4], const float (&factor)[2]) {
#pragma unroll
    for (int i = 0; i < 4 * N; i++) x[i / 4][i % 4] *= factor[i % 4 / 2];
}

// ---- Backward, where rows are keys and columns are queries ----

// A lane's two keys.
struct Keys {
    int first; // the second is 8 further
    uint32_t reach[2];

    __device__ __forceinline__ Keys(const BackwardPlan &plan, int key_tile, int warp, int keys = TILE_KEYS)
        : first(key_tile * keys + 16 * warp + lane_row(0)), reach{plan.reach.data[first], plan.reach.data[first + 8]} {}

    // Column 0 is query `begin`.
    template <int N> __device__ __forceinline__ void mask(float (&s)[N][4], int begin) const {
        int end = first + static_cast<int>(min(reach[0], reach[1] + 8));
        if (!__any_sync(ALL_LANES, begin - 8 < first || begin + 8 * N > end)) return;
        uint32_t distance = begin + lane_column() - first; // wraps for a query before the key
#pragma unroll
        for (int i = 0; i < 4 * N; i++) {
            int half = i % 4 / 2;
            if (distance + (i / 4 * 8 + i % 2 - 8 * half) >= reach[half]) s[i / 4][i % 4] = -INFINITY;
        }
    }

    // Writes a finished sweep: rounded if it is the tile's only one, else to its slot. The warp has the
    // fragments from `piece` on, of ACROSS in a row.
    template <typename T, int N, int KEYS = TILE_KEYS, int ACROSS = N>
    __device__ __forceinline__ void store(const gk_dualkv_params &p, const BackwardPlan &plan, const Sweep &sweep,
                                          const float (&dk)[N][4], const float (&dv)[N][4], int piece = 0,
                                          int size = 8 * ACROSS) const {
        if (sweep.partial < 0) {
#pragma unroll
            for (int half = 0; half < 2; half++) {
                int key = first + 8 * half;
                store_row(row_of<T>(p.dk, key, sweep.kv_head) + 8 * piece, key < p.tokens, dk, half, p.scale,
                          size - 8 * piece);
                store_row(row_of<T>(p.dv, key, sweep.kv_head) + 8 * piece, key < p.tokens, dv, half, 1,
                          size - 8 * piece);
            }
            return;
        }
        constexpr int MATRIX = KEYS / 16 * ACROSS * WARP;
        float4 *to = reinterpret_cast<float4 *>(plan.partials.data) + int64_t{2} * MATRIX * sweep.partial +
                     (first % KEYS / 16 * ACROSS + piece) * WARP + lane_index();
#pragma unroll
        for (int n = 0; n < N; n++) {
            to[n * WARP] = make_float4(dk[n][0], dk[n][1], dk[n][2], dk[n][3]);
            to[n * WARP + MATRIX] = make_float4(dv[n][0], dv[n][1], dv[n][2], dv[n][3]);
        }
    }
};

// A value for each of a lane's columns.
template <int N> struct Columns {
    float2 pairs[N];

    __device__ __forceinline__ explicit Columns(const float *from) {
#pragma unroll
        for (int n = 0; n < N; n++) pairs[n] = *reinterpret_cast<const float2 *>(from + 8 * n + lane_column());
    }
    __device__ __forceinline__ float operator[](int i) const { return i % 2 ? pairs[i / 4].y : pairs[i / 4].x; }
};

// Scores become the forward's probabilities. `lse` is in base 2.
template <int N>
__device__ __forceinline__ void to_probabilities(float (&s)[N][4], const Columns<N> &lse, float scale2) {
#pragma unroll
    for (int i = 0; i < 4 * N; i++) s[i / 4][i % 4] = exp2_approx(fmaf(s[i / 4][i % 4], scale2, -lse[i]));
}

// The gradient of the probabilities becomes that of the scaled scores.
template <int N>
__device__ __forceinline__ void to_score_gradient(float (&d)[N][4], const float (&prob)[N][4],
                                                  const Columns<N> &delta) {
#pragma unroll
    for (int i = 0; i < 4 * N; i++) d[i / 4][i % 4] = prob[i / 4][i % 4] * (d[i / 4][i % 4] - delta[i]);
}

} // namespace gk::dualkv
