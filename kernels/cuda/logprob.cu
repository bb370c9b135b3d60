// The training head's log-softmax: a target's log-prob and the entropy, and their gradient.
//
// logits [rows, vocab] in fp32. Forward gives a row to a block, which reads it once and keeps a running
// maximum. Backward is element-wise, and gives a block a span of one row. Both are bound by memory
// bandwidth. Rows are read 16 bytes at a time when all of them are aligned, and by element otherwise.
#include <cfloat>

#include "common.cuh"
#include "ops.cuh"

namespace gk {
namespace {

constexpr int THREADS = 512;
constexpr int LOADS = 4; // in flight per thread, to cover the latency of memory

template <typename T, int WIDTH> struct alignas(sizeof(T) * WIDTH) Vector { T at[WIDTH]; };

// One thread's share of the span of THREADS * LOADS vectors that starts at vector `first`.
template <int WIDTH> struct Share {
    Vector<float, WIDTH> logits[LOADS];

    static __device__ int index(int first, int load) { return first + load * THREADS + static_cast<int>(threadIdx.x); }

    __device__ Share(const float *row, int first, int vectors) {
#pragma unroll
        for (int i = 0; i < LOADS; i++) {
#pragma unroll
            for (int j = 0; j < WIDTH; j++) logits[i].at[j] = -INFINITY;
            int at = index(first, i);
            if (at < vectors) logits[i] = reinterpret_cast<const Vector<float, WIDTH> *>(row)[at];
        }
    }
};

// Over the logits x seen so far, with d = (x - top) * inv_temperature: sum of e^d, and sum of d e^d.
// Terms with e^d = 0 are skipped, since d may be -inf. A NaN reaches `sum`.
struct Moments {
    float top = -FLT_MAX, sum = 0, weighted = 0;

    __device__ void raise_top(float new_top, float inv_temperature) {
        float d = (top - new_top) * inv_temperature, e = __expf(d);
        weighted = e > 0 ? e * (weighted + d * sum) : 0;
        sum *= e;
        top = new_top;
    }

    __device__ void add(float x, float inv_temperature) {
        float d = (x - top) * inv_temperature, e = __expf(d);
        sum += e;
        weighted += e > 0 ? e * d : 0;
    }
};

template <int WIDTH> __global__ void __launch_bounds__(THREADS) forward_kernel(gk_logprob_params p) {
    int64_t row = blockIdx.x;
    const float *logits = p.logits + row * p.vocab;
    int vectors = p.vocab / WIDTH;

    Moments m;
    for (int first = 0; first < vectors; first += THREADS * LOADS) {
        Share<WIDTH> share(logits, first, vectors);
        float top = m.top;
#pragma unroll
        for (int i = 0; i < LOADS * WIDTH; i++) top = fmaxf(top, share.logits[i / WIDTH].at[i % WIDTH]);
        m.raise_top(top, p.inv_temperature);
#pragma unroll
        for (int i = 0; i < LOADS * WIDTH; i++) m.add(share.logits[i / WIDTH].at[i % WIDTH], p.inv_temperature);
    }
    m.raise_top(block_reduce(m.top, -FLT_MAX, Max{}), p.inv_temperature);
    float sum = block_reduce(m.sum, 0.0F, Sum{});
    float weighted = block_reduce(m.weighted, 0.0F, Sum{});

    if (threadIdx.x != 0) return;
    int64_t target = p.targets[row];
    float log_sum = logf(sum);
    p.lse[row] = m.top * p.inv_temperature + log_sum;
    p.logprob[row] = target >= 0 && target < p.vocab ? (logits[target] - m.top) * p.inv_temperature - log_sum : NAN;
    if (p.entropy != nullptr) p.entropy[row] = log_sum - weighted / sum;
}

// A thread writes only elements that it has read, so d_logits may be logits.
template <typename T, int WIDTH> __global__ void __launch_bounds__(THREADS) backward_kernel(gk_logprob_params p) {
    int vectors = p.vocab / WIDTH;
    unsigned spans = ceil_div(vectors, THREADS * LOADS);
    int64_t row = blockIdx.x / spans;
    int first = static_cast<int>(blockIdx.x % spans) * THREADS * LOADS;
    Share<WIDTH> share(p.logits + row * p.vocab, first, vectors);

    int64_t target = p.targets[row];
    float lse = p.lse[row];
    float d_logprob = target >= 0 && target < p.vocab ? p.d_logprob[row] * p.inv_temperature : NAN;
    float d_entropy = p.d_entropy != nullptr ? p.d_entropy[row] * p.inv_temperature : 0;
    float entropy = p.d_entropy != nullptr ? p.entropy[row] : 0;
    auto *d_logits = reinterpret_cast<Vector<T, WIDTH> *>(static_cast<T *>(p.d_logits) + row * p.vocab);

#pragma unroll
    for (int i = 0; i < LOADS; i++) {
        int at = Share<WIDTH>::index(first, i);
        Vector<T, WIDTH> out;
#pragma unroll
        for (int j = 0; j < WIDTH; j++) {
            float log_p = share.logits[i].at[j] * p.inv_temperature - lse, prob = __expf(log_p);
            float hit = at * WIDTH + j == target ? 1 : 0;
            float spread = prob > 0 ? prob * (log_p + entropy) : 0;
            out.at[j] = static_cast<T>(d_logprob * (hit - prob) - d_entropy * spread);
        }
        if (at < vectors) d_logits[at] = out;
    }
}

bool rows_aligned(const void *data, int vocab) {
    return vocab % 4 == 0 && reinterpret_cast<uintptr_t>(data) % GK_CUDA_ALIGN == 0;
}

template <typename T, int WIDTH> gk_status launch_backward(gk_context *ctx, const gk_logprob_params *p) {
    auto blocks = static_cast<unsigned>(p->rows) * ceil_div(p->vocab / WIDTH, THREADS * LOADS);
    return launch(ctx, backward_kernel<T, WIDTH>, {"logprob_backward", dim3(blocks), THREADS}, *p);
}

} // namespace

gk_status logprob_forward(gk_context *ctx, const gk_logprob_params *p) {
    if (p->rows == 0) return GK_OK;
    auto *kernel = rows_aligned(p->logits, p->vocab) ? forward_kernel<4> : forward_kernel<1>;
    return launch(ctx, kernel, {"logprob_forward", dim3(p->rows), THREADS}, *p);
}

gk_status logprob_backward(gk_context *ctx, const gk_logprob_params *p) {
    if (p->rows == 0) return GK_OK;
    bool aligned = rows_aligned(p->logits, p->vocab) && rows_aligned(p->d_logits, p->vocab);
    auto run = [&](auto element) {
        using T = decltype(element);
        return aligned ? launch_backward<T, 4>(ctx, p) : launch_backward<T, 1>(ctx, p);
    };
    return p->dtype == GK_F32 ? run(0.0F) : with_dtype(p->dtype, run);
}

} // namespace gk
