// A lane's share of a product's tile, and the ways to finish it (gk_finish).
//
// wgmma leaves a lane two adjacent columns of every eight, in rows r and r + 8 of each strip of 64: its lines. Lanes
// trade those until each access is a vector of 16 bytes, and eight lanes fill a line of the cache. One warp finishes on
// each scheduler, with no other to hide its latencies, so nothing here branches by element and loads run ahead.
#pragma once

#include "gate.cuh"

#include <cfloat>

namespace gk {

constexpr int RUN = 32; // columns that four lanes trade

// A row's sums over one tile of logits, with d = (logit - top) * inv_temperature: those of e^d and of d e^d.
struct TileMoments {
    float top, sum, weighted;
};

// bfloat16 has the range to hold e^(logit * inv_temperature) itself, unless the tile's top is far from 0. A row of such
// tiles needs no second pass to bring them to one scale.
template <typename T> __device__ __forceinline__ bool is_absolute(float top, float inv_temperature) {
    return std::is_same_v<T, __nv_bfloat16> && fabsf(top * inv_temperature) <= 55;
}

template <typename T, int STRIPS, int COLUMNS> struct Tile {
    static constexpr int LINES = 2 * STRIPS, RUNS = COLUMNS / RUN, PAIRS = COLUMNS / 8;
    float (&y)[STRIPS][PAIRS][4];
    const gk_product_params &p;
    int first_row, first; // the lane's first row, and the tile's first column
    int quad = threadIdx.x % 4;

    __device__ __forceinline__ float &value(int line, int pair, int odd) const {
        return y[line / 2][pair][line % 2 * 2 + odd];
    }

    __device__ __forceinline__ int64_t row(int line) const { return first_row + line / 2 * 64 + line % 2 * 8; }

    // Of two lanes `step` apart, the first ends with both lows and the second with both highs. The whole warp must
    // call.
    template <typename V> static __device__ __forceinline__ void trade(V &low, V &high, int step) {
        const bool second = threadIdx.x & step;
        const V got = __shfl_xor_sync(ALL_LANES, second ? low : high, step);
        low = second ? got : low, high = second ? high : got;
    }

    // Between rows r and r + 1.
    template <typename V> static __device__ __forceinline__ void trade_rows(V &low, V &high) {
        trade(low.x, high.x, 4), trade(low.y, high.y, 4), trade(low.z, high.z, 4), trade(low.w, high.w, 4);
    }

    // The eight columns from run * RUN + quad * 8 on.
    __device__ __forceinline__ uint4 rounded(int line, int run) const {
        uint32_t x[4];
#pragma unroll
        for (int j = 0; j < 4; j++) x[j] = pack2<T>(value(line, 4 * run + j, 0), value(line, 4 * run + j, 1));
        trade(x[0], x[1], 1), trade(x[2], x[3], 1), trade(x[0], x[2], 2), trade(x[1], x[3], 2);
        return make_uint4(x[0], x[1], x[2], x[3]);
    }

    // Where a vector belongs once rows have traded: in row r + odd, and `ahead` of the lane's own `column`.
    struct Place {
        int64_t row;
        int column, ahead;
        bool inside;

        template <typename E> __device__ __forceinline__ E *in(const void *array, int width) const {
            return element_at<E>(array, row, width, column) + ahead;
        }
    };

    __device__ __forceinline__ Place place(int line, int odd, int offset, int ahead) const {
        const int64_t at = (first_row & ~1) + line / 2 * 64 + line % 2 * 8 + odd;
        return {at, first + offset, ahead, ahead < (at < p.rows ? p.n - first - offset : 0)};
    }

    // 16-bit vectors are numbered by line and run, and each even one has traded with the next.
    __device__ __forceinline__ Place place_of_vector(int i) const {
        return place(i / RUNS, i % 2, threadIdx.x % 8 * 8, i % RUNS / 2 * 2 * RUN);
    }

    __device__ __forceinline__ void round_two(uint4 *x, int i) const {
        x[0] = rounded(i / RUNS, i % RUNS), x[1] = rounded(i / RUNS, i % RUNS + 1);
        trade_rows(x[0], x[1]);
    }

    // To pairs BEGIN up to END, whose first column has bias[first].
    template <int BEGIN, int END> __device__ __forceinline__ void add_bias(const T *bias, int n) const {
#pragma unroll
        for (int j = BEGIN; j < END; j++) {
            const int at = first + (j - BEGIN) * 8 + quad * 2;
            const float2 b = unpack2<T>(at < n ? __ldg(reinterpret_cast<const uint32_t *>(bias + at)) : 0);
#pragma unroll
            for (int line = 0; line < LINES; line++) value(line, j, 0) += b.x, value(line, j, 1) += b.y;
        }
    }

    __device__ __forceinline__ void store(void *out, int line) const {
        uint4 x[2];
#pragma unroll
        for (int i = line * RUNS; i < (line + 1) * RUNS; i++) {
            if (i % 2 == 0) round_two(x, i);
            const Place at = place_of_vector(i);
            store_if(at.inside, at.template in<T>(out, p.n), x[i % 2]);
        }
    }

    // The four columns from run * RUN + half * 16 + quad % 2 * 8 + quad / 2 * 4 on.
    __device__ __forceinline__ float4 four(int line, int run, int half) const {
        const int j = 4 * run + 2 * half;
        float4 x = {value(line, j, 0), value(line, j, 1), value(line, j + 1, 0), value(line, j + 1, 1)};
        trade(x.x, x.z, 1), trade(x.y, x.w, 1);
        return x;
    }

    __device__ __forceinline__ void add_to_residual() const {
        constexpr int COUNT = LINES * RUNS, MOST_AHEAD = 5;
        constexpr int FIRST_AHEAD =
            COUNT > 16 ? 1 : MOST_AHEAD; // each run that is done frees the registers for one more
        const int offset = threadIdx.x % 8 / 4 * 16 + quad % 2 * 8 + quad / 2 * 4;
        auto place_of = [&](int i, int odd) { return place(i / RUNS, odd, offset, i % RUNS * RUN); };
        auto asked = [](int i) { return i < 0 ? 0 : min(COUNT, i + min(FIRST_AHEAD + i / 3, MOST_AHEAD)); };
        uint4 before[COUNT][2];
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
#pragma unroll
            for (int j = 0; j < 2 * MOST_AHEAD; j++) {
                const int next = asked(i - 1) + j / 2;
                const Place at = place_of(next, j % 2);
                if (next < asked(i)) load_if(at.inside, before[next][j % 2], at.template in<float>(p.residual, p.n));
            }
            float4 x[2] = {four(i / RUNS, i % RUNS, 0), four(i / RUNS, i % RUNS, 1)};
            trade_rows(x[0], x[1]);
#pragma unroll
            for (int odd = 0; odd < 2; odd++) {
                auto add = [&](uint32_t a, float b) { return __float_as_uint(__uint_as_float(a) + p.scale * b); };
                const uint4 a = before[i][odd];
                const Place at = place_of(i, odd);
                store_if(at.inside, at.template in<float>(p.out, p.n),
                         make_uint4(add(a.x, x[odd].x), add(a.y, x[odd].y), add(a.z, x[odd].z), add(a.w, x[odd].w)));
            }
        }
    }

    // The tile's first half is gates, and its second half their ups.
    __device__ __forceinline__ void gate() const {
        const gk_gate_params &g = p.gate;
        if (const T *bias = static_cast<const T *>(p.bias))
            add_bias<0, PAIRS / 2>(bias, g.n), add_bias<PAIRS / 2, PAIRS>(bias + g.n, g.n);
#pragma unroll
        for (int i = 0; i < LINES * RUNS / 2; i++) {
            const int line = i / (RUNS / 2), run = i % (RUNS / 2);
            const uint4 gates = rounded(line, run), ups = rounded(line, run + RUNS / 2);
            const int column = first + quad * 8;
            const bool inside = run * RUN < (row(line) < p.rows ? g.n - column : 0);
            T *both = element_at<T>(g.both, row(line), 2 * g.n, column) + run * RUN;
            store_if(inside && g.both, both, gates), store_if(inside && g.both, both + g.n, ups);
            store_if(inside, element_at<T>(g.mixed, row(line), g.n, column) + run * RUN, mixed_of<T>(gates, ups));
        }
    }

    __device__ __forceinline__ void gate_backward() const {
        constexpr int COUNT = LINES * RUNS, AHEAD = 8; // vectors, and how far their loads run ahead
        const gk_gate_params &g = p.gate;
        uint4 mixed[COUNT], gates[COUNT], ups[COUNT];
        auto load = [&](int i) {
            const Place at = place_of_vector(i);
            const T *both = at.template in<T>(g.both, 2 * g.n);
            load_if(at.inside, gates[i], both), load_if(at.inside, ups[i], both + g.n);
        };
#pragma unroll
        for (int i = 0; i < COUNT; i += 2) { // rounding two vectors frees the registers for a load
            round_two(mixed + i, i);
            if (i / 2 < AHEAD) load(i / 2);
        }
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            // The branch also keeps the compiler from mixing the lines, which would spill.
            if (i % RUNS == 0 && place_of_vector(i).row >= p.rows) return;
            if (i + AHEAD < COUNT) load(i + AHEAD);
            gate_gradient<T>(gates[i], ups[i], mixed[i]);
            const Place at = place_of_vector(i);
            T *d_both = at.template in<T>(g.d_both, 2 * g.n);
            store_if(at.inside, d_both, gates[i]), store_if(at.inside, d_both + g.n, ups[i]);
            store_if(at.inside && g.mixed, at.template in<T>(g.mixed, g.n), mixed[i]);
        }
    }

    // Calls visit(logit, spot) on the lane's logits of a line. The spot counts from the lane's first column.
    template <typename Visit> __device__ __forceinline__ void each(int line, Visit visit) const {
#pragma unroll
        for (int i = 0; i < 2 * PAIRS; i++) visit(value(line, i / 2, i % 2), i / 2 * 8 + i % 2);
    }

    // The spot of a word among the lane's logits, or one that it lacks.
    __device__ __forceinline__ int spot_of(int64_t word) const {
        return word >= first && word < first + COLUMNS ? static_cast<int>(word) - first - quad * 2 : -1;
    }

    // Leaves the target's logit in `logprob` and the exponentials in `d_logits`, for merge_tiles.
    __device__ __forceinline__ void moments(int line) const {
        const gk_logprob_params &h = p.head;
        const bool real = row(line) < p.rows;
        const int end = p.n - first - quad * 2, target = real ? spot_of(h.targets[row(line)]) : -1;
        if (first + COLUMNS > p.n) each(line, [&](float &x, int spot) { x = spot < end ? x : -INFINITY; });
        if (target >= 0 && target % 8 < 2) {
            float picked = 0;
            each(line, [&](float x, int spot) { picked = spot == target ? x : picked; });
            h.logprob[row(line)] = picked;
        }
        TileMoments m = {-FLT_MAX, 0, 0};
        each(line, [&](float x, int) { m.top = fmaxf(m.top, x); });
        m.top = warp_reduce<4>(m.top, Max{});
        const float scale = h.inv_temperature * LOG2_E;
        each(line, [&](float &x, int) {
            const float d = (x - m.top) * scale;
            x = exp2_approx(d);
            m.sum += x, m.weighted += x * fmaxf(d, -FLT_MAX); // 0 * -inf would be NaN
        });
        m.sum = warp_reduce<4>(m.sum, Sum{}), m.weighted = warp_reduce<4>(m.weighted, Sum{}) * (1 / LOG2_E);
        if (real && quad == 0)
            *element_at<TileMoments>(p.scratch, row(line), ceil_div(p.n, COLUMNS), first / COLUMNS) = m;
        if (!h.d_logits) return;
        const float level = is_absolute<T>(m.top, h.inv_temperature) ? exp2_approx(m.top * scale) : 1;
        each(line, [&](float &x, int) { x *= level; });
        store(h.d_logits, line);
    }

    // As logprob.cu's backward.
    __device__ __forceinline__ void d_logits(int line) const {
        const gk_logprob_params &h = p.head;
        const int64_t at = min(row(line), int64_t{p.rows - 1}), word = h.targets[at];
        const int target = spot_of(word - p.first_word);
        const float d_logprob = word >= 0 && word < h.vocab ? h.d_logprob[at] * h.inv_temperature : NAN;
        const float d_entropy = h.d_entropy ? h.d_entropy[at] * h.inv_temperature : 0;
        const float lse = h.lse[at], offset = d_logprob + (h.d_entropy ? d_entropy * h.entropy[at] : 0);
        each(line, [&](float &x, int spot) {
            const float log_p = x * h.inv_temperature - lse;
            const float pull = offset + d_entropy * fmaxf(log_p, -1e3F); // the probability is 0 by then
            x = (spot == target ? d_logprob : 0) - exp2_approx(log_p * LOG2_E) * pull;
        });
        store(h.d_logits, line);
    }

    template <gk_finish FINISH> __device__ __forceinline__ void finish() const {
        if (FINISH <= GK_FINISH_ADD && p.bias) add_bias<0, PAIRS>(static_cast<const T *>(p.bias), p.n);
        if constexpr (FINISH == GK_FINISH_ADD) add_to_residual();
        if constexpr (FINISH == GK_FINISH_GATE) gate();
        if constexpr (FINISH == GK_FINISH_GATE_BACKWARD) gate_backward();
#pragma unroll
        for (int line = 0; line < LINES; line++) {
            if constexpr (FINISH == GK_FINISH_STORE) store(p.out, line);
            if constexpr (FINISH == GK_FINISH_LOGPROB) moments(line);
            if constexpr (FINISH == GK_FINISH_D_LOGITS) d_logits(line);
        }
    }
};

} // namespace gk
