// A decode step of the gated delta rule: the convolution, the state's update and the gated norm, in one launch.
//
// A block takes a row and a value head, and a thread one channel. S only streams past: a warp takes eight columns at a
// time, for their products with k and q, to which the held updates add terms of their own. Memory bounds it, as blocks
// are small enough to hide each other's latency. In a step graph the reads start before the previous kernel has ended.
#include "cuda/ptx_hopper.cuh"
#include "delta.cuh"

namespace gk::delta_rule {
namespace {

constexpr int THREADS = DIM, WARPS = THREADS / WARP, BATCH = 8;
constexpr int BLOCKS = GK_HOPPER_CODE ? 8 : 6; // other chips need more than 64 registers

struct Shared {
    float extra[GK_EXTRA_LINES][DIM];
    float k[DIM], q[DIM], along[2][DIM];
    float2 overlaps[GK_HELD_UPDATES + 1]; // of each held k, and last of k itself, with k and q
    float qq, v[DIM], gate[DIM];          // kept here, to leave the registers to S
    Scalars rates;
    float *lines[2][LINES]; // of the state, and of its copy
};

__device__ __forceinline__ float4 &lane_of(float *line) { return reinterpret_cast<float4 *>(line)[threadIdx.x % WARP]; }

// Of 16 values, lanes 2 i and 2 i + 1 get the warp's sum of x[i].
template <int COUNT> __device__ __forceinline__ float sum_each(const float (&x)[COUNT]) {
    if constexpr (COUNT == 1) {
        return x[0] + __shfl_xor_sync(ALL_LANES, x[0], 1);
    } else {
        const bool upper = threadIdx.x & COUNT;
        float halves[COUNT / 2];
#pragma unroll
        for (int i = 0; i < COUNT / 2; i++) {
            const float low = x[i], high = x[COUNT / 2 + i];
            halves[i] = (upper ? high : low) + __shfl_xor_sync(ALL_LANES, upper ? low : high, COUNT);
        }
        return sum_each(halves);
    }
}

struct Columns {
    float4 at[BATCH];

    __device__ __forceinline__ void load(Shared &shared, int first) {
#pragma unroll
        for (int i = 0; i < BATCH; i++) at[i] = __ldcs(&lane_of(shared.lines[0][first + i]));
    }

    __device__ __forceinline__ void settle(Shared &shared, int first, int held, int copies) {
#pragma unroll 1
        for (int n = 0; n < held; n++) {
            const float4 k = lane_of(shared.extra[HELD + 2 * n]);
#pragma unroll
            for (int i = 0; i < BATCH; i++)
                at[i] = updated(at[i], shared.extra[HEADER][1 + n], k, shared.extra[HELD + 2 * n + 1][first + i]);
        }
#pragma unroll 1
        for (int copy = 0; copy < copies; copy++) {
#pragma unroll
            for (int i = 0; i < BATCH; i++) __stcs(&lane_of(shared.lines[copy][first + i]), at[i]);
        }
    }

    __device__ __forceinline__ void multiply(Shared &shared, int first) const {
        const float4 k = lane_of(shared.k), q = lane_of(shared.q);
        float sums[2 * BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++) sums[i] = dot(at[i], k), sums[BATCH + i] = dot(at[i], q);
        const float sum = sum_each(sums);
        const int index = threadIdx.x % WARP / 2;
        if (threadIdx.x % 2 == 0) shared.along[index / BATCH][first + index % BATCH] = sum;
    }
};

// Leaves q and k in shared memory, and returns the thread's channel of v.
template <typename T>
__device__ __forceinline__ float convolve(Shared &shared, const gk_delta_params &p, const T *in, int head, int copies) {
    static_assert(GK_TAPS == 4);
    const int i = threadIdx.x;
    float4 taps[3];
    float x[3];
#pragma unroll
    for (int part = 0; part < 3; part++) {
        const int column = gk_delta_column(&p, head, part) + i;
        taps[part] = load4<T>(p.weights.taps, column * GK_TAPS), x[part] = static_cast<float>(in[column]);
    }
#pragma unroll
    for (int part = 0; part < 3; part++) {
        const float(*past)[DIM] = shared.extra + part * PAST;
        const float4 window = make_float4(past[0][i], past[1][i], past[2][i], x[part]);
#pragma unroll 1
        for (int copy = 0; copy < copies; copy++) {
            float *const *to = shared.lines[copy] + DIM + part * PAST;
            to[0][i] = window.y, to[1][i] = window.z, to[2][i] = window.w;
        }
        x[part] = dot(window, taps[part]), x[part] *= sigmoid(x[part]);
    }
    shared.q[i] = x[0], shared.k[i] = x[1];
    return x[2];
}

__device__ __forceinline__ void find_overlaps(Shared &shared, int held) {
    const float4 k = lane_of(shared.k), q = lane_of(shared.q);
    for (int n = threadIdx.x / WARP; n <= held; n += WARPS) {
        const float4 other = n < held ? lane_of(shared.extra[HELD + 2 * n]) : k;
        const float2 both = make_float2(warp_reduce(dot(other, k), Sum{}), warp_reduce(dot(other, q), Sum{}));
        if (threadIdx.x % WARP == 0) shared.overlaps[n] = both;
    }
    const float qq = warp_reduce(dot(q, q), Sum{});
    if (threadIdx.x == 0) shared.qq = qq;
}

template <typename T>
__global__ void __launch_bounds__(THREADS, BLOCKS) step_kernel(const __grid_constant__ gk_delta_params p) {
    __shared__ __align__(16) Shared shared;
    const int row = blockIdx.x / p.value_heads, head = blockIdx.x % p.value_heads, i = threadIdx.x, warp = i / WARP;
    // It starts early only in a step graph, where no kernel that may still run writes the rows or this layer's states.
    int32_t mark;
    const int32_t name = gk_run_at(&p, row, &mark).to, copies = mark < 0 ? 1 : 2;
    if (name < 0) return wait_previous_kernel(); // we mustn't end before it does
    for (int line = i; line < copies * LINES; line += THREADS)
        shared.lines[line / LINES][line % LINES] = gk_state_line(&p, line < LINES ? name : mark, head, line % LINES);
    __syncthreads();

    int held = static_cast<int>(__ldcg(shared.lines[0][DIM + HEADER]));
    Columns columns;
    columns.load(shared, warp * BATCH);
    for (int line = warp; line < HELD + 2 * held; line += WARPS)
        copy16_async(shared_address(&lane_of(shared.extra[line])), &lane_of(shared.lines[0][DIM + line]));
    commit_copies(), wait_copies<0>();
    wait_previous_kernel(), release_next_kernel();
    __syncthreads();

    const T *in = static_cast<const T *>(p.in) + static_cast<int64_t>(row) * p.stride;
    const float z = static_cast<float>(in[gk_delta_column(&p, head, 3) + i]), gain = value_at<T>(p.weights.gain, i);
    const Rates<T> rates(p, in, head);
    shared.v[i] = convolve(shared, p, in, head, copies), shared.gate[i] = gain * z * sigmoid(z);
    if (i == 0) shared.rates = {rates.decay, rates.strength};
    __syncthreads();

    const bool settles = held == GK_HELD_UPDATES || copies > 1;
#pragma unroll 1
    for (int first = warp * BATCH; first < DIM; first += WARPS * BATCH) {
        if (settles) columns.settle(shared, first, held, copies);
        columns.multiply(shared, first);
        if (first + WARPS * BATCH < DIM) columns.load(shared, first + WARPS * BATCH);
    }
    if (settles) held = 0;
    find_overlaps(shared, held);
    __syncthreads();

    float along_k = shared.along[0][i], along_q = shared.along[1][i];
    for (int n = 0; n < held; n++) {
        const float decay = shared.extra[HEADER][1 + n], step = shared.extra[HELD + 2 * n + 1][i];
        along_k = along_k * decay + step * shared.overlaps[n].x,
        along_q = along_q * decay + step * shared.overlaps[n].y;
    }
    Scalars s = shared.rates;
    s.set_lengths(shared.overlaps[held].x, shared.qq, shared.overlaps[held].y);
    const auto [step, out] = s.step_and_output(shared.v[i], along_k, along_q);
    for (int copy = 0; copy < copies; copy++) {
        float *const *to = shared.lines[copy] + DIM;
        to[HELD + 2 * held][i] = shared.k[i], to[HELD + 2 * held + 1][i] = step;
        if (i == 0) to[HEADER][0] = static_cast<float>(held + 1), to[HEADER][1 + held] = s.decay;
    }
    const float scale = rsqrtf(block_reduce(out * out, 0.0F, Sum{}) / DIM + p.weights.eps);
    static_cast<T *>(p.out)[static_cast<int64_t>(blockIdx.x) * DIM + i] = static_cast<T>(out * scale * shared.gate[i]);
}

} // namespace

gk_status step(gk_context *ctx, const gk_delta_params &p) {
    const Launch shape = {"delta", dim3(p.count * p.value_heads), THREADS, 0, ctx->capturing};
    return with_dtype(p.dtype, [&](auto element) { return launch(ctx, step_kernel<decltype(element)>, shape, p); });
}

} // namespace gk::delta_rule
