// What a block of the portable product does with its sums. Its warps leave them in shared memory, and half a warp then
// takes a row: it adds them in a fixed order, and finishes two adjacent columns in each lane.
#pragma once

#include "tile.cuh"

namespace gk::portable {

template <typename T, typename Shape> struct Finisher {
    static constexpr int ROWS = Shape::ROWS, COLUMNS = Shape::COLUMNS;
    static constexpr int LANES = 16, LINES = THREADS / LANES, PASSES = ceil_div(COLUMNS, 2 * LANES);
    static constexpr int SQUARE_LANES = THREADS / ROWS, EARLY_SQUARES = SQUARE_LANES < 8 ? 2 : 1;
    static constexpr int SUM_WIDTH = COLUMNS + 8; // floats; the padding keeps the stores free of bank conflicts

    struct alignas(16) Shared {
        float sums[Shape::K_WARPS][ROWS][SUM_WIDTH], biases[COLUMNS], gains[COLUMNS], scales[ROWS];
    };
    static_assert(sizeof(Shared) <= Shape::STAGES * Shape::STAGE_BYTES);

    const gk_linear_params &p;
    const Place<Shape> &at;
    const int line = threadIdx.x / LANES, slot = threadIdx.x % LANES;

    int rows, columns; // that are there, from the tile's first row and the lane's first column on
    int64_t first_offset;

    // As they are read, so that nothing waits for them until the products are done.
    uint32_t bias = 0, gain = 0;
    float4 squares[EARLY_SQUARES] = {};
    float2 old[PASSES] = {};

    __device__ __forceinline__ Finisher(const gk_linear_params &p_, const Place<Shape> &at_) : p(p_), at(at_) {}

    __device__ __forceinline__ void read() {
        const gk_fusion &f = p.fusion;
        rows = p.rows - at.first_row, columns = min(COLUMNS, at.n - at.first) - 2 * slot;
        first_offset = static_cast<int64_t>(at.first_row + line) * at.plan.width + at.plan.first_outputs[at.matrix] +
                       at.first + 2 * slot;
        if (threadIdx.x < COLUMNS) {
            const int column = min(at.column_of(threadIdx.x), at.n - 1);
            const void *biases = p.matrices[at.matrix_of(threadIdx.x)].bias;
            if (biases) bias = static_cast<const uint16_t *>(biases)[column];
            if (f.gained && f.gain.wide) gain = static_cast<const uint32_t *>(f.gain.data)[column];
            if (f.gained && !f.gain.wide) gain = static_cast<const uint16_t *>(f.gain.data)[column];
        }
#pragma unroll
        for (int turn = 0; turn < EARLY_SQUARES && f.x_squares.data; turn++) squares[turn] = four_squares(turn);
        read_residual(line);
    }

    static __device__ Shared &shared() { return *reinterpret_cast<Shared *>(shared_memory()); }

    __device__ __forceinline__ float4 four_squares(int turn) const {
        const int fours = padded_parts(p.fusion.x_squares) / 4, four = turn * SQUARE_LANES + threadIdx.x % SQUARE_LANES;
        const int row = min(at.first_row + static_cast<int>(threadIdx.x) / SQUARE_LANES, p.rows - 1);
        const auto *from = reinterpret_cast<const float4 *>(p.fusion.x_squares.data);
        return four < fours ? __ldcg(from + row * fours + four) : float4{};
    }

    __device__ __forceinline__ int64_t offset_of(int row) const { return first_offset + (row - line) * at.plan.width; }

    __device__ __forceinline__ bool is_stored(int row, int pass) const {
        return row < rows && 2 * LANES * pass < columns;
    }

    __device__ __forceinline__ void read_residual(int row) {
        if (p.kind != GK_LINEAR_RESIDUAL) return;
        const auto *from = reinterpret_cast<const float2 *>(static_cast<const float *>(p.out) + offset_of(row));
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++) {
            if (is_stored(row, pass)) old[pass] = __ldcg(from + pass * LANES);
        }
    }

    template <int M, int N> __device__ __forceinline__ void share(const float (&sums)[M][N][4]) const {
        const gk_fusion &f = p.fusion;
        const int lane = threadIdx.x % WARP;
        float *to = &shared().sums[at.k_warp][at.warp_row + lane / 4][at.warp_column + lane % 4 * 2];
#pragma unroll
        for (int i = 0; i < 2 * M * N; i++) {
            const int n = i % N, eighth = i / N;
            const float *pair = sums[eighth / 2][n] + eighth % 2 * 2;
            *reinterpret_cast<float2 *>(to + eighth * 8 * SUM_WIDTH + 8 * n) = make_float2(pair[0], pair[1]);
        }
        if (threadIdx.x < COLUMNS) {
            shared().biases[threadIdx.x] = unpack2<T>(bias).x;
            shared().gains[threadIdx.x] = (f.gain.wide ? __uint_as_float(gain) : unpack2<T>(gain).x) + f.gain.from_one;
        }
        float scale = 1;
        if (f.x_squares.data) {
            float total = sum_of(squares[0]) + (EARLY_SQUARES > 1 ? sum_of(squares[EARLY_SQUARES - 1]) : 0);
#pragma unroll 1
            for (int turn = EARLY_SQUARES; 4 * turn * SQUARE_LANES < f.x_squares.parts; turn += 2)
                total += sum_of(four_squares(turn)) + sum_of(four_squares(turn + 1));
            scale = rsqrt_approx(__fdividef(warp_reduce<SQUARE_LANES>(total, Sum{}), static_cast<float>(p.k)) + f.eps);
        }
        if (threadIdx.x % SQUARE_LANES == 0) shared().scales[threadIdx.x / SQUARE_LANES] = scale;
    }

    __device__ __forceinline__ int column_in(int pass) const { return min(2 * (pass * LANES + slot), COLUMNS - 2); }

    __device__ __forceinline__ float2 pair_at(int row, int column) const {
        float2 sum = {};
#pragma unroll
        for (int k = 0; k < Shape::K_WARPS; k++) {
            const float2 part = *reinterpret_cast<const float2 *>(&shared().sums[k][row][column]);
            sum.x += part.x, sum.y += part.y;
        }
        const float2 added = *reinterpret_cast<const float2 *>(&shared().biases[column]);
        return make_float2(sum.x * shared().scales[row] + added.x, sum.y * shared().scales[row] + added.y);
    }

    template <typename Finish> __device__ __forceinline__ void each_row(Finish finish) {
#pragma unroll 1
        for (int round = 0; round < ROWS / LINES; round++) finish(round * LINES + line);
    }

    __device__ __forceinline__ void store() {
        if (p.kind == GK_LINEAR_RESIDUAL) return each_row([&](int row) { add_to_residual(row); });
        if (p.kind == GK_LINEAR_SWIGLU) return store_gated();
        if constexpr (COLUMNS == GK_SUM_TILE) {
            if (p.kind == GK_LINEAR_LOGITS) return each_row([&](int row) { store_logits(row); });
        }
        each_row([&](int row) { store_plain(row); });
    }

    __device__ __forceinline__ void store_plain(int row) const {
        T *to = static_cast<T *>(p.out) + offset_of(row);
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++) {
            const float2 y = pair_at(row, column_in(pass));
            store_if(is_stored(row, pass), to + 2 * LANES * pass, pack2<T>(y.x, y.y));
        }
    }

    // A pair of outputs takes four columns, so fewer lanes fill a row.
    __device__ __forceinline__ void store_gated() const {
        constexpr int FEWER = ROWS > LINES ? LANES / 2 : LANES;
        const int output = threadIdx.x % FEWER * 2, outputs = min(COLUMNS / 2, at.n - at.first) - output;
        auto finish = [&](auto combine) {
#pragma unroll 1
            for (int row = threadIdx.x / FEWER; row < min(ROWS, rows); row += THREADS / FEWER) {
                T *to = static_cast<T *>(p.out) + static_cast<int64_t>(at.first_row + row) * at.n + at.first + output;
#pragma unroll
                for (int i = 0; i < COLUMNS / 2; i += 2 * FEWER) {
                    const int column = min(2 * (output + i), COLUMNS - 4);
                    const float2 a = pair_at(row, column), b = pair_at(row, column + 2);
                    store_if(i < outputs, to + i, pack2<T>(combine(a.x, a.y), combine(b.x, b.y)));
                }
            }
        };
        with_gate<T>(p, finish);
    }

    __device__ __forceinline__ void add_to_residual(int row) {
        const gk_fusion &f = p.fusion;
        float total = 0;
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++) {
            const bool stored = is_stored(row, pass);
            const int64_t offset = offset_of(row) + 2 * LANES * pass;
            const float2 y = pair_at(row, column_in(pass)), sum = make_float2(old[pass].x + y.x, old[pass].y + y.y);
            const float *gains = &shared().gains[column_in(pass)];
            store_if(stored, static_cast<float *>(p.out) + offset, sum);
            store_if(stored && f.gained, static_cast<T *>(f.gained) + offset,
                     pack2<T>(sum.x * gains[0], sum.y * gains[1]));
            total += stored ? sum.x * sum.x + sum.y * sum.y : 0;
        }
        if (row + LINES < ROWS) read_residual(row + LINES);
        if (!f.gained) return;
        // The last tile's lanes write the zeros that pad the parts.
        const int part = blockIdx.y + slot, parts = padded_parts(f.squares);
        total = warp_reduce<LANES>(total, Sum{});
        store_if(row < rows && (slot == 0 || (blockIdx.y + 1 == gridDim.y && part < parts)),
                 f.squares.data + (at.first_row + row) * parts + part, __float_as_uint(slot == 0 ? total : 0));
    }

    __device__ __forceinline__ void store_logits(int row) const {
        float2 y[PASSES];
        float top = -INFINITY, total = 0;
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++) {
            y[pass] = is_stored(row, pass) ? pair_at(row, column_in(pass)) : make_float2(-INFINITY, -INFINITY);
            store_if(is_stored(row, pass), static_cast<float *>(p.out) + offset_of(row) + 2 * LANES * pass, y[pass]);
            top = fmaxf(top, fmaxf(y[pass].x, y[pass].y));
        }
        if (!p.fusion.tile_sums) return;
        top = warp_reduce<LANES>(top, Max{});
        const float base = top == -INFINITY ? 0 : top, slope = p.fusion.inv_temperature * LOG2_E;
#pragma unroll
        for (const float2 &pair : y)
            total += exp2_approx((pair.x - base) * slope) + exp2_approx((pair.y - base) * slope);
        total = warp_reduce<LANES>(total, Sum{});
        store_if(is_stored(row, 0) && slot == 0, p.fusion.tile_sums + (at.first_row + row) * gridDim.y + blockIdx.y,
                 make_float2(top, total));
    }
};

} // namespace gk::portable
