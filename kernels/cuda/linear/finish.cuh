// What a block of hopper.cu does with its sums, for each kind of product.
//
// A lane holds sums[n][2 * half + i], for row `row + 8 * half` and column 8 n + 2 (lane % 4) + i of the tile. One warp
// runs an instruction every four or five clocks, and the next kernel waits for all of them. So each finisher works out
// its addresses while the previous kernel runs, and `read` starts its loads before the products.
#pragma once

#include "cuda/ptx_hopper.cuh"
#include "linear.cuh"

namespace gk {

// A block's tile, and a thread's place in it.
struct Place {
    int matrix, n;            // which matrix, and its rows
    int first_row, first;     // of the tile in x, and in that matrix
    int rows;                 // of x in the tile
    int first_out, out_width; // its first column in `out`
    int row, quad;            // the lane's upper row in the tile, and lane % 4
};

// What the products of the lane's two rows are multiplied by. The four lanes of a row share its parts.
struct RowScales {
    const float4 *from[2];
    int left; // fours of parts from this lane's first on
    float inv_k, eps;
    float4 parts[2] = {};
    float of[2] = {};

    __device__ __forceinline__ RowScales(const gk_linear_params &p, const Place &at) {
        const gk_squares &squares = p.fusion.x_squares;
        const int fours = squares.data ? padded_parts(squares) / 4 : 0;
        left = fours - at.quad, inv_k = 1.0F / static_cast<float>(p.k), eps = squares.data ? p.fusion.eps : 1;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int row = at.first_row + min(at.row + 8 * half, at.rows - 1);
            from[half] = reinterpret_cast<const float4 *>(squares.data) + row * fours + at.quad;
        }
        keep(from[0], from[1], left, inv_k, eps);
    }

    __device__ __forceinline__ void read() {
        if (left > 0) parts[0] = __ldcg(from[0]), parts[1] = __ldcg(from[1]);
#pragma unroll 1
        for (int i = 4; i < left; i += 4) of[0] += sum_of(__ldcg(from[0] + i)), of[1] += sum_of(__ldcg(from[1] + i));
    }

    __device__ __forceinline__ void settle() {
#pragma unroll
        for (int half = 0; half < 2; half++)
            of[half] = rsqrt_approx(warp_reduce<4>(of[half] + sum_of(parts[half]), Sum{}) * inv_k + eps);
    }
};

// SWIGLU and LOGITS are never split, and go from registers to `out`.
template <typename Out> struct DirectFinisher {
    Out *to[2];
    int columns[2]; // from the lane's first on, or 0 in a row that isn't there
    const float2 *biases;

    __device__ __forceinline__ DirectFinisher(const gk_linear_params &p, const Place &at, const float *tile_biases)
        : biases(reinterpret_cast<const float2 *>(tile_biases) + at.quad) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int row = at.row + 8 * half, column = at.first + 2 * at.quad;
            to[half] = static_cast<Out *>(p.out) + static_cast<int64_t>(at.first_row + row) * at.n + column;
            columns[half] = row < at.rows ? at.n - column : 0;
        }
        keep(to[0], to[1], columns[0], columns[1]);
    }

    template <int N> __device__ __forceinline__ void scale(float (&sums)[N][4], int n, const RowScales &scales) const {
        const float2 bias = biases[4 * n];
#pragma unroll
        for (int i = 0; i < 4; i++) sums[n][i] = sums[n][i] * scales.of[i / 2] + (i % 2 ? bias.y : bias.x);
    }

    template <int N, typename Combine>
    __device__ __forceinline__ void gate(float (&sums)[N][4], const RowScales &scales, Combine combine) const {
#pragma unroll
        for (int n = 0; n < N / 2; n++) {
            if (N > 16 && n % 4 == 0) __syncwarp(); // or the compiler starts on all at once, and spills
            scale(sums, n, scales), scale(sums, N / 2 + n, scales);
#pragma unroll
            for (int half = 0; half < 2; half++) {
                const float *gates = sums[n] + 2 * half, *ups = sums[N / 2 + n] + 2 * half;
                const uint32_t pair = pack2<Out>(combine(gates[0], ups[0]), combine(gates[1], ups[1]));
                store_if(8 * n < columns[half], to[half] + 8 * n, pair);
            }
        }
    }

    // The bias is -inf past the vocabulary.
    template <int N>
    __device__ __forceinline__ void logits(const gk_linear_params &p, const Place &at, float (&sums)[N][4],
                                           const RowScales &scales) const {
        static_assert(8 * N == GK_SUM_TILE);
#pragma unroll
        for (int n = 0; n < N; n++) scale(sums, n, scales);
#pragma unroll
        for (int i = 0; i < 2 * N; i++) {
            const int n = i / 2, half = i % 2;
            store_if(8 * n < columns[half], to[half] + 8 * n, make_float2(sums[n][2 * half], sums[n][2 * half + 1]));
        }
        if (!p.fusion.tile_sums) return;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            float top = -INFINITY, total = 0;
#pragma unroll
            for (int n = 0; n < N; n++) top = fmaxf(top, fmaxf(sums[n][2 * half], sums[n][2 * half + 1]));
            top = warp_reduce<4>(top, Max{});
            const float base = top == -INFINITY ? 0 : top, slope = p.fusion.inv_temperature * LOG2_E;
#pragma unroll
            for (int i = 0; i < 2 * N; i++) total += exp2_approx((sums[i / 2][2 * half + i % 2] - base) * slope);
            total = warp_reduce<4>(total, Sum{});
            gk_tile_sum *sum = p.fusion.tile_sums + (at.first_row + at.row + 8 * half) * gridDim.z + blockIdx.z;
            store_if(columns[half] > 0 && at.quad == 0, sum, make_float2(top, total));
        }
    }
};

// Floats between the rows of an inbox. This keeps the two rows of a quarter warp in different banks.
__host__ __device__ constexpr int inbox_width(int columns) { return columns % 32 == 16 ? columns : columns + 16; }

// CONCAT and RESIDUAL. The blocks of a cluster share the tile's k. Row r goes to line r / splits of the inbox of block
// r % splits, which adds the parts in the order of k. An inbox is [splits, lines, inbox_width]. In it, as in a lane,
// four floats are two columns and the two that lie 8 further on.
template <typename T, int COLUMNS> struct ConcatFinisher {
    static constexpr int LANES = COLUMNS > 64 ? 32 : COLUMNS > 32 ? 16 : COLUMNS / 4; // that take a line
    static constexpr int LINE_BYTES = inbox_width(COLUMNS) * sizeof(float);

    int splits;
    uint32_t send_to[2], signal[2]; // for the lane's two rows; no signal for one that isn't there

    // A thread then takes a line in each round.
    int rounds, lines[2], parts; // lines in which it has its first, and its second, pair of columns
    uint32_t from, part_bytes, round_bytes;
    int round_elements, round_parts;
    T *out; // or, with a residual, where its gained copy goes
    bool gained;
    float *residual, *squares;
    float2 bias[2], gain[2] = {}, old[2][2] = {}; // the residual is read two rounds ahead

    static __device__ uint32_t bytes_sent_here(const Place &at, int splits) {
        return splits * ((at.rows - blockIdx.x + splits - 1) / splits) * COLUMNS * sizeof(float);
    }

    // `first_block` is the tile's first in the cluster.
    __device__ __forceinline__ ConcatFinisher(const gk_linear_params &p, const Place &at, const float *biases,
                                              uint32_t inbox, Barrier &arrived, int threads, int first_block)
        : splits(p.tiling.splits) {
        const gk_fusion &f = p.fusion;
        const int each = ceil_div(at.rows, splits), step = threads / LANES, block = blockIdx.x;
        const int line = threadIdx.x / LANES, slot = threadIdx.x % LANES, own = min(slot, COLUMNS / 4 - 1);
        const int column = own / 4 * 16 + own % 4 * 2, row = at.first_row + line * splits + block;
        const int own_lines = ceil_div(max(0, at.rows - block - line * splits), step * splits);
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const int sent = at.row + 8 * i;
            send_to[i] = inbox + (block * each + sent / splits) * LINE_BYTES + 16 * at.quad,
            signal[i] = shared_address(&arrived);
            const int owner = first_block + sent % splits;
            if (splits > 1) send_to[i] = in_block(send_to[i], owner), signal[i] = in_block(signal[i], owner);
            if (sent >= at.rows) signal[i] = 0;
            lines[i] = slot == own && at.first + column + 8 * i < at.n ? own_lines : 0;
            bias[i] = *reinterpret_cast<const float2 *>(biases + column + 8 * i);
            if (f.gained && lines[i] > 0) gain[i] = load_gains2<T>(f.gain, at.first + column + 8 * i);
        }
        rounds = __shfl_sync(ALL_LANES, own_lines, 0);
        from = inbox + line * LINE_BYTES + 16 * own, part_bytes = each * LINE_BYTES, round_bytes = step * LINE_BYTES;
        const int64_t offset = static_cast<int64_t>(row) * at.out_width + at.first_out + column;
        const bool adds = p.kind == GK_LINEAR_RESIDUAL;
        out = static_cast<T *>(adds ? f.gained : p.out) + offset, gained = f.gained;
        residual = adds ? static_cast<float *>(p.out) + offset : nullptr;
        round_elements = step * splits * at.out_width, round_parts = step * splits * padded_parts(f.squares);

        // The last tile's lanes write the zeros that pad the parts.
        const int part = blockIdx.z + slot;
        parts = slot == 0 || (blockIdx.z + 1 == gridDim.z && part < padded_parts(f.squares)) ? own_lines : 0;
        squares = f.squares.data + row * padded_parts(f.squares) + part;
        keep(send_to[0], send_to[1], signal[0], signal[1], rounds, lines[0], lines[1], parts, from, part_bytes,
             round_bytes, round_elements, round_parts, out, residual, squares);
    }

    __device__ __forceinline__ void read_ahead(float2 (&pairs)[2], int round, int ahead) const {
#pragma unroll
        for (int i = 0; i < 2; i++) {
            if (round + ahead < lines[i])
                pairs[i] = __ldcg(reinterpret_cast<const float2 *>(residual + ahead * round_elements + 8 * i));
        }
    }

    __device__ __forceinline__ void read() {
        if (residual) read_ahead(old[0], 0, 0), read_ahead(old[1], 0, 1);
    }

    __device__ __forceinline__ void send(const float (&sums)[COLUMNS / 8][4], const RowScales &scales) const {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            if (!signal[half]) continue;
            auto four = [&](int n) {
                const float *a = sums[2 * n] + 2 * half, *b = sums[2 * n + 1] + 2 * half, scale = scales.of[half];
                return make_float4(a[0] * scale, a[1] * scale, b[0] * scale, b[1] * scale);
            };
            if (splits == 1) {
#pragma unroll
                for (int n = 0; n < COLUMNS / 16; n++) store_shared(send_to[half] + 64 * n, four(n));
            } else {
#pragma unroll
                for (int n = 0; n < COLUMNS / 16; n++) send_async(send_to[half] + 64 * n, four(n), signal[half]);
            }
        }
    }

    // Once the inbox is full.
    __device__ __forceinline__ void store() {
#pragma unroll 1
        for (int round = 0; round < rounds; round++, from += round_bytes, out += round_elements) {
            float2 y[2] = {bias[0], bias[1]};
            const int count = round < lines[0] ? splits : 0;
#pragma unroll 1
            for (int split = 0; split < count; split += 2) {
                const float4 a = load_shared(from + split * part_bytes);
                const float4 b = split + 1 < count ? load_shared(from + (split + 1) * part_bytes) : float4{};
                y[0].x += a.x + b.x, y[0].y += a.y + b.y, y[1].x += a.z + b.z, y[1].y += a.w + b.w;
            }
            if (residual) {
                add_to_residual(y, round);
            } else {
#pragma unroll
                for (int i = 0; i < 2; i++) store_if(round < lines[i], out + 8 * i, pack2<T>(y[i].x, y[i].y));
            }
        }
    }

    __device__ __forceinline__ void add_to_residual(const float2 (&y)[2], int round) {
        float total = 0;
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const float2 sum = make_float2(old[0][i].x + y[i].x, old[0][i].y + y[i].y);
            store_if(round < lines[i], residual + 8 * i, sum);
            store_if(gained && round < lines[i], out + 8 * i, pack2<T>(sum.x * gain[i].x, sum.y * gain[i].y));
            total += round < lines[i] ? sum.x * sum.x + sum.y * sum.y : 0;
            old[0][i] = old[1][i];
        }
        total = warp_reduce<LANES>(total, Sum{});
        store_if(gained && round < parts, squares, __float_as_uint(threadIdx.x % LANES == 0 ? total : 0));
        read_ahead(old[1], round, 2);
        residual += round_elements, squares += round_parts;
    }
};

} // namespace gk
