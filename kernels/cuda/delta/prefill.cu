// Runs of the gated delta rule in prefill, and copies of states.
//
// A block takes a run and a value head. The state is read once into registers and written once: eight lanes share a
// column of it, and a thread has a piece of four columns. Tokens come eight at a time. All threads convolve them, a
// warp for each works out its scalars, the state takes them in turn with no barrier, and a warp for each norms its
// output. The chain of tokens bounds it.
#include "cuda/ops.cuh"
#include "delta.cuh"

namespace gk::delta_rule {
namespace {

constexpr int THREADS = 256, TOKENS = THREADS / WARP;
constexpr int LANES = 8, PIECES = DIM / LANES / 4, COLUMNS = DIM * LANES / THREADS;

struct Shared {
    float4 parts[TOKENS][3][DIM / 4], out[TOKENS][DIM / 4];
    float extra[GK_EXTRA_LINES][DIM];
    float *lines[LINES];
    Scalars scalars[TOKENS];
};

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

    __device__ __forceinline__ void update(float decay, const float4 *keys, const float (&step)[COLUMNS]) {
#pragma unroll
        for (int j = 0; j < PIECES; j++) {
            const float4 k = keys[piece(j)];
#pragma unroll
            for (int i = 0; i < COLUMNS; i++) at[i][j] = updated(at[i][j], decay, k, step[i]);
        }
    }

    __device__ __forceinline__ void apply_held(const Shared &shared) {
#pragma unroll 1
        for (int n = 0; n < static_cast<int>(shared.extra[HEADER][0]); n++) {
            float step[COLUMNS];
#pragma unroll
            for (int i = 0; i < COLUMNS; i++) step[i] = shared.extra[HELD + 2 * n + 1][column(i)];
            update(shared.extra[HEADER][1 + n], reinterpret_cast<const float4 *>(shared.extra[HELD + 2 * n]), step);
        }
    }

    // The new S^T q follows from the old S^T k and S^T q, so both sums cross the lanes together.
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
            const float v = reinterpret_cast<const float *>(shared.parts[token][2])[column(i)];
            const float2 both =
                s.step_and_output(v, warp_reduce<LANES>(along_k[i], Sum{}), warp_reduce<LANES>(along_q[i], Sum{}));
            if (threadIdx.x % LANES == 0) reinterpret_cast<float *>(shared.out[token])[column(i)] = both.y;
            step[i] = both.x;
        }
        update(s.decay, shared.parts[token][1], step);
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
    const Rates<T> rates(p, row, head);
    Scalars s = {rates.decay, rates.strength};
    s.set_lengths(warp_reduce(dot(k, k), Sum{}), warp_reduce(dot(q, q), Sum{}), warp_reduce(dot(k, q), Sum{}));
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
    __syncthreads(); // `lines` is free, and `extra` is whole
    if (threadIdx.x < LINES) shared.lines[threadIdx.x] = gk_state_line(&p, name, head, threadIdx.x);
    __syncthreads();
}

template <typename T>
__global__ void __launch_bounds__(THREADS, 2) runs_kernel(const __grid_constant__ gk_delta_params p) {
    __shared__ Shared shared;
    const int head = blockIdx.x % p.value_heads, warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    const gk_delta_run run = p.runs[blockIdx.x / p.value_heads];
    if (run.to < 0) return;
    auto ours = [&](int line) -> float4 & { return reinterpret_cast<float4 *>(shared.extra[line])[lane]; };
    auto stored = [&](int line) -> float4 & { return reinterpret_cast<float4 *>(shared.lines[DIM + line])[lane]; };

    State state;
    if (run.from >= 0) {
        find_lines(shared, p, run.from, head);
        state.visit(shared, [](float4 &here, const float4 *there) { here = *there; });
    }
    for (int line = warp; line < GK_EXTRA_LINES; line += TOKENS) ours(line) = run.from >= 0 ? stored(line) : float4{};
    __syncthreads();
    state.apply_held(shared);
    for (int done = 0; done < run.count; done += TOKENS) {
        const int count = min(TOKENS, run.count - done);
        const int64_t first = run.first + done;
        const T *in = static_cast<const T *>(p.in) + first * p.stride;
        convolve(shared, p, in, head, count);
        __syncthreads();
        if (warp < count) find_scalars(shared, p, in + warp * p.stride, head, warp);
        __syncthreads();
#pragma unroll 1
        for (int token = 0; token < count; token++) state.take(shared, token);
        __syncthreads(); // `out` is next written two barriers on
        if (warp < count) {
            T *to = static_cast<T *>(p.out) + ((first + warp) * p.value_heads + head) * DIM;
            write_output(to, shared.out[warp][lane], p, in + warp * p.stride, head);
        }
    }
    find_lines(shared, p, run.to, head);
    state.visit(shared, [](const float4 &here, float4 *there) { *there = here; });
    for (int line = warp; line < HELD; line += TOKENS) stored(line) = line == HEADER ? float4{} : ours(line);
}

} // namespace
} // namespace gk::delta_rule

gk_status gk::delta(gk_context *ctx, const gk_delta_params *p) {
    using namespace delta_rule;
    if (p->dim != DIM) {
        return gk_fail(ctx, GK_UNSUPPORTED, "model: gated delta heads of size %d are not supported on a GPU, only %d",
                       p->dim, DIM);
    }
    if (p->rows) return step(ctx, *p);
    const Launch shape = {"delta_runs", dim3(p->count * p->value_heads), THREADS};
    return with_dtype(p->dtype, [&](auto element) { return launch(ctx, runs_kernel<decltype(element)>, shape, *p); });
}
