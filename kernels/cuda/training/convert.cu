// Copies between dtypes, with scaling and padding: a layer's weights or adapters in one launch. A thread takes eight
// elements of a row, as one vector where the move's shapes allow. Memory bounds large moves, and the launch small ones.
#include "ops.cuh"

#include <algorithm>

namespace gk {
namespace {

constexpr int THREADS = 256;
constexpr int MOST_MOVES = 40; // that fit in a kernel's 4 KB of parameters

struct Moves {
    gk_move at[MOST_MOVES];
    unsigned ends[MOST_MOVES]; // one past each one's last block
    bool aligned[MOST_MOVES];
};

template <typename T> __device__ __forceinline__ float read(const gk_array &from, int64_t row, int column) {
    return from.wide ? row_at<float>(from, row)[column] : static_cast<float>(row_at<T>(from, row)[column]);
}

template <typename T> __global__ void __launch_bounds__(THREADS) convert_kernel(const __grid_constant__ Moves moves) {
    int index = 0;
    while (blockIdx.x >= moves.ends[index]) index++;
    const gk_move &m = moves.at[index];
    const int64_t vector = int64_t{blockIdx.x - (index > 0 ? moves.ends[index - 1] : 0)} * THREADS + threadIdx.x;
    const int64_t across = ceil_div(m.columns, 8), row = vector / across, from = row - m.first_row;
    const int column = static_cast<int>(vector - row * across) * 8;
    const int covered = from >= 0 && from < m.from_rows ? m.from_columns : 0;
    if (row >= m.rows) return;

    if (moves.aligned[index]) {
        float x[8] = {}, before[8] = {};
        if (column < covered) load8<T>(x, {m.from.data, m.from.wide}, from * m.from.stride + column);
        if (m.add) load8<T>(before, {m.to.data, m.to.wide}, row * m.to.stride + column);
#pragma unroll
        for (int i = 0; i < 8; i++) x[i] = x[i] * m.scale + before[i];
        return m.to.wide ? store8(row_at<float>(m.to, row) + column, x) : store8(row_at<T>(m.to, row) + column, x);
    }
    for (int i = column; i < min(column + 8, m.columns); i++) {
        const float x = (i < covered ? read<T>(m.from, from, i) * m.scale : 0) + (m.add ? read<T>(m.to, row, i) : 0);
        if (m.to.wide) {
            row_at<float>(m.to, row)[i] = x;
        } else {
            row_at<T>(m.to, row)[i] = static_cast<T>(x);
        }
    }
}

bool is_aligned(const gk_array &array, int columns) {
    return columns % 8 == 0 && array.stride % 8 == 0 && reinterpret_cast<uintptr_t>(array.data) % GK_CUDA_ALIGN == 0;
}

} // namespace

gk_status convert(gk_context *ctx, const gk_move *all, int32_t count, gk_dtype dtype) {
    for (int first = 0; first < count; first += MOST_MOVES) {
        Moves moves = {};
        unsigned blocks = 0;
        for (int i = 0; i < std::min(MOST_MOVES, count - first); i++) {
            const gk_move &m = moves.at[i] = all[first + i];
            moves.ends[i] = blocks += ceil_div<int64_t>(int64_t{m.rows} * ceil_div(m.columns, 8), THREADS);
            moves.aligned[i] = is_aligned(m.to, m.columns) && is_aligned(m.from, m.from_columns);
        }
        GK_TRY(with_dtype(dtype, [&](auto element) {
            return launch(ctx, convert_kernel<decltype(element)>, {"convert", dim3(blocks), THREADS}, moves);
        }));
    }
    return GK_OK;
}

} // namespace gk
