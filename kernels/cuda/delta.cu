// The gated delta rule: the convolution, the state's update and the gated norm, in one launch.
//
// A block takes a run and a value head. The state is read once into registers: eight lanes share a column of it, and a
// thread has a piece of four columns. Tokens come eight at a time. All threads convolve them, a warp for each works out
// its scalars, the state takes them in turn with no barrier, and a warp for each norms its output. The chain of tokens
// bounds prefill.
//
// Memory bounds decode. A token's update is two vectors, so most steps store only those, and the next read applies them
// again. A block also asks L2 for a later block's state, which keeps memory busy while it computes.
#include "common.cuh"
#include "delta.h"
#include "ops.cuh"

namespace gk {
namespace {

constexpr int DIM = GK_GPU_DELTA_DIM, LINES = DIM + GK_EXTRA_LINES, PAST = GK_TAPS - 1;
constexpr int THREADS = 256, TOKENS = THREADS / WARP;
constexpr int LANES = 8, PIECES = DIM / LANES / 4, COLUMNS = DIM * LANES / THREADS;

// Among the extra lines: the count of held updates and their decays, then each one's k and its step for each column.
constexpr int HEADER = GK_PAST_LINES, HELD = HEADER + 1;
constexpr int BLOCKS_AHEAD = 2; // for each multiprocessor: as many as run at once

struct Scalars {
    float decay, strength, k_scale, q_scale, overlap; // the last is k . q, both scaled
};

struct Shared {
    float4 parts[TOKENS][3][DIM / 4], out[TOKENS][DIM / 4];
    float extra[GK_EXTRA_LINES][DIM];
    float *lines[LINES];
    Scalars scalars[TOKENS];
};

__device__ __forceinline__ float dot(float4 a, float4 b) { return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }
__device__ __forceinline__ float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }

template <typename T> __device__ __forceinline__ float value_at(gk_values from, int index) {
    return from.wide ? static_cast<const float *>(from.data)[index]
                     : static_cast<float>(static_cast<const T *>(from.data)[index]);
}

template <typename T> __device__ __forceinline__ float4 load4(gk_values from, int first) {
    const float2 low = load_gains2<T>(from, first), high = load_gains2<T>(from, first + 2);
    return make_float4(low.x, low.y, high.x, high.y);
}

// A thread's share of the state. Its columns are THREADS / LANES apart, and its pieces of one LANES.
struct State {
    float4 at[COLUMNS][PIECES] = {};

    __device__ __forceinline__ static int column(int i) { return threadIdx.x / LANES + i * (THREADS / LANES); }
    __device__ __forceinline__ static int piece(int j) { return threadIdx.x % LANES + j * LANES; }

    // Calls move(here, there) on each float4 of S.
    template <typename Move> __device__ __forceinline__ void visit(Shared &shared, Move move) {
#pragma unroll
        for (int i = 0; i < COLUMNS; i++) {
#pragma unroll
            for (int j = 0; j < PIECES; j++)
                move(at[i][j], reinterpret_cast<float4 *>(shared.lines[column(i)]) + piece(j));
        }
    }

    // S = decay * S + k step^T, or without DECAYS, S + k step^T.
    template <bool DECAYS>
    __device__ __forceinline__ void update(float decay, const float4 *keys, const float (&step)[COLUMNS]) {
        if (!DECAYS) decay = 1;
#pragma unroll
        for (int j = 0; j < PIECES; j++) {
            const float4 k = keys[piece(j)];
#pragma unroll
            for (int i = 0; i < COLUMNS; i++) {
                float4 &x = at[i][j];
                x = make_float4(x.x * decay + step[i] * k.x, x.y * decay + step[i] * k.y, x.z * decay + step[i] * k.z,
                                x.w * decay + step[i] * k.w);
            }
        }
    }

    // Each step is multiplied by the decays after it, so that S is scaled only once.
    __device__ __forceinline__ void catch_up(const Shared &shared, int held) {
        const float *decays = shared.extra[HEADER] + 1;
#pragma unroll 1
        for (int n = 0; n < held; n++) {
            float later = 1, step[COLUMNS];
            for (int m = n + 1; m < held; m++) later *= decays[m];
#pragma unroll
            for (int i = 0; i < COLUMNS; i++) step[i] = later * shared.extra[HELD + 2 * n + 1][column(i)];
            const auto *keys = reinterpret_cast<const float4 *>(shared.extra[HELD + 2 * n]);
            n == 0 ? update<true>(later * decays[0], keys, step) : update<false>(1, keys, step);
        }
    }

    // The new S^T q follows from the old S^T k and S^T q, so both sums cross the lanes together. The steps take the
    // place of v.
    __device__ __forceinline__ void take(Shared &shared, int token) {
        const Scalars s = shared.scalars[token];
        float along_k[COLUMNS] = {}, along_q[COLUMNS] = {};
#pragma unroll
        for (int j = 0; j < PIECES; j++) {
            const float4 q = shared.parts[token][0][piece(j)], k = shared.parts[token][1][piece(j)];
#pragma unroll
            for (int i = 0; i < COLUMNS; i++) along_k[i] += dot(at[i][j], k), along_q[i] += dot(at[i][j], q);
        }
        float step[COLUMNS];
#pragma unroll
        for (int i = 0; i < COLUMNS; i++) {
            float &value = reinterpret_cast<float *>(shared.parts[token][2])[column(i)];
            const float v = value;
            const float change = s.strength * (v - s.decay * s.k_scale * warp_reduce<LANES>(along_k[i], Sum{}));
            const float out = s.decay * s.q_scale * warp_reduce<LANES>(along_q[i], Sum{}) + change * s.overlap;
            step[i] = change * s.k_scale;
            __syncwarp();
            if (threadIdx.x % LANES == 0)
                reinterpret_cast<float *>(shared.out[token])[column(i)] = out, value = step[i];
        }
        update<true>(s.decay, shared.parts[token][1], step);
    }
};

// A channel stays with one thread, so its past needs no barrier.
template <typename T>
__device__ __forceinline__ void convolve(Shared &shared, const gk_delta_params &p, const T *in, int head, int count) {
    static_assert(GK_TAPS == 4);
#pragma unroll 1
    for (int channel = threadIdx.x; channel < 3 * DIM; channel += THREADS) {
        const int part = channel / DIM, i = channel % DIM, column = gk_delta_column(&p, head, part) + i;
        const float4 taps = load4<T>(p.weights.taps, column * GK_TAPS);
        float(*past)[DIM] = shared.extra + part * PAST;
        float4 window = make_float4(0, past[0][i], past[1][i], past[2][i]);
#pragma unroll 4
        for (int token = 0; token < count; token++) {
            window = make_float4(window.y, window.z, window.w, static_cast<float>(in[token * p.stride + column]));
            const float x = dot(window, taps);
            reinterpret_cast<float *>(shared.parts[token][part])[i] = x * sigmoid(x);
        }
        past[0][i] = window.y, past[1][i] = window.z, past[2][i] = window.w;
    }
}

// These two are a warp's.
template <typename T>
__device__ __forceinline__ void find_scalars(Shared &shared, const gk_delta_params &p, const T *row, int head,
                                             int token) {
    const float4 q = shared.parts[token][0][threadIdx.x % WARP], k = shared.parts[token][1][threadIdx.x % WARP];
    const T *strengths = row + gk_strength_column(&p, head);
    const float a = static_cast<float>(strengths[p.value_heads]) + value_at<T>(p.weights.step_bias, head);
    Scalars s;
    s.decay = expf(-expf(value_at<T>(p.weights.log_rate, head)) * (fmaxf(a, 0) + log1pf(expf(-fabsf(a)))));
    s.strength = sigmoid(static_cast<float>(strengths[0]));
    s.k_scale = rsqrtf(warp_reduce(dot(k, k), Sum{}) + GK_LENGTH_EPS);
    s.q_scale = rsqrtf((warp_reduce(dot(q, q), Sum{}) + GK_LENGTH_EPS) * DIM);
    s.overlap = warp_reduce(dot(k, q), Sum{}) * s.k_scale * s.q_scale;
    if (threadIdx.x % WARP == 0) shared.scalars[token] = s;
}

template <typename T>
__device__ __forceinline__ void write_output(T *to, float4 x, const gk_delta_params &p, const T *row, int head) {
    const int first = threadIdx.x % WARP * 4;
    const float4 gain = load4<T>(p.weights.gain, first);
    const float4 z = load4<T>({row}, gk_delta_column(&p, head, 3) + first);
    const float scale = rsqrtf(warp_reduce(dot(x, x), Sum{}) / DIM + p.weights.eps);
    auto gated = [&](float value, float weight, float gate) { return value * scale * weight * gate * sigmoid(gate); };
    *reinterpret_cast<uint2 *>(to + first) = make_uint2(pack2<T>(gated(x.x, gain.x, z.x), gated(x.y, gain.y, z.y)),
                                                        pack2<T>(gated(x.z, gain.z, z.z), gated(x.w, gain.w, z.w)));
}

__device__ __forceinline__ void find_lines(Shared &shared, const gk_delta_params &p, int name, int head) {
    if (threadIdx.x < LINES) shared.lines[threadIdx.x] = gk_state_line(&p, name, head, threadIdx.x);
}

__device__ __forceinline__ void prefetch_state(const gk_delta_params &p, int block) {
    const int row = block / p.value_heads;
    if (row < p.count && threadIdx.x < LINES && p.rows[row].state == GK_ROW_LIVE)
        prefetch_to_l2(gk_state_line(&p, row * p.row_pages, block % p.value_heads, threadIdx.x), DIM * sizeof(float));
}

// A warp's.
__device__ __forceinline__ void store_extra(const Shared &shared, int line, const void *from) {
    reinterpret_cast<float4 *>(shared.lines[DIM + line])[threadIdx.x % WARP] =
        static_cast<const float4 *>(from)[threadIdx.x % WARP];
}

// The past inputs, and the header of a state that then has `held` updates, the last of them token 0's.
__device__ __forceinline__ void store_small_parts(const Shared &shared, int held) {
    const int warp = threadIdx.x / WARP;
    for (int line = warp; line < GK_PAST_LINES; line += TOKENS) store_extra(shared, line, shared.extra[line]);
    if (threadIdx.x == 0) shared.lines[DIM + HEADER][0] = static_cast<float>(held);
    if (held == 0) return;
    if (threadIdx.x == 0) shared.lines[DIM + HEADER][held] = shared.scalars[0].decay;
    if (warp == 1 || warp == 2) store_extra(shared, HELD + 2 * (held - 1) + warp - 1, shared.parts[0][warp]);
}

template <typename T>
__global__ void __launch_bounds__(THREADS, 2) delta_kernel(const __grid_constant__ gk_delta_params p, int ahead) {
    __shared__ Shared shared;
    const int head = blockIdx.x % p.value_heads, warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    // It starts early only in a step graph, where no kernel that may still run writes the rows or this layer's states.
    int32_t mark;
    const gk_delta_run run = gk_run_at(&p, blockIdx.x / p.value_heads, &mark);
    if (run.to < 0) return wait_previous_kernel(); // we mustn't end before it does

    State state;
    if (run.from >= 0) {
        find_lines(shared, p, run.from, head);
        __syncthreads();
        for (int line = warp; line < GK_EXTRA_LINES; line += TOKENS)
            copy16_async(shared_address(shared.extra[line] + 4 * lane), shared.lines[DIM + line] + 4 * lane);
        commit_copies();
        state.visit(shared, [](float4 &here, const float4 *there) { here = __ldcs(there); });
    } else {
        for (int i = threadIdx.x; i < HELD * DIM; i += THREADS) shared.extra[i / DIM][i % DIM] = 0;
    }
    if (ahead > 0) prefetch_state(p, blockIdx.x + ahead);
    wait_previous_kernel(), release_next_kernel();
    wait_copies<0>();
    __syncthreads();
    const int held = static_cast<int>(shared.extra[HEADER][0]);
    if (run.count == 0) state.catch_up(shared, held);
    for (int done = 0; done < run.count; done += TOKENS) {
        const int count = min(TOKENS, run.count - done);
        const int64_t first = run.first + done;
        const T *in = static_cast<const T *>(p.in) + first * p.stride;
        convolve(shared, p, in, head, count);
        __syncthreads();
        if (warp < count) find_scalars(shared, p, in + warp * p.stride, head, warp);
        if (done == 0) state.catch_up(shared, held); // only now, so that S could arrive meanwhile
        __syncthreads();
#pragma unroll 1
        for (int token = 0; token < count; token++) state.take(shared, token);
        __syncthreads(); // `out` is next written two barriers on
        if (warp < count) {
            T *to = static_cast<T *>(p.out) + ((first + warp) * p.value_heads + head) * DIM;
            write_output(to, shared.out[warp][lane], p, in + warp * p.stride, head);
        }
    }
#pragma unroll 1
    for (int name = run.to; name >= 0; name = name == mark ? -1 : mark) {
        if (name != run.from) __syncthreads(), find_lines(shared, p, name, head), __syncthreads();
        const bool holds = p.rows && name == run.from && held < GK_HELD_UPDATES;
        store_small_parts(shared, holds ? held + 1 : 0);
        if (!holds) state.visit(shared, [](const float4 &here, float4 *there) { __stcs(there, here); });
    }
}

} // namespace

gk_status delta(gk_context *ctx, const gk_delta_params *p) {
    if (p->dim != DIM) {
        return gk_fail(ctx, GK_UNSUPPORTED, "model: gated delta heads of size %d are not supported on a GPU, only %d",
                       p->dim, DIM);
    }
    const Launch shape = {"delta", dim3(p->count * p->value_heads), THREADS, 0, ctx->capturing};
    const int ahead = p->rows ? BLOCKS_AHEAD * ctx->processors : 0;
    return with_dtype(p->dtype,
                      [&](auto element) { return launch(ctx, delta_kernel<decltype(element)>, shape, *p, ahead); });
}

} // namespace gk
