// Matrix products, by the route that their tiling names. The library's is here: one cuBLAS call per matrix,
// with a pass before for biases and one after for SwiGLU; memory bounds those two.
#include "cublas.cuh"
#include "cuda/ops.cuh"
#include "cuda/training/ops.cuh"
#include "linear.cuh"
#include "portable/tile.cuh"

namespace gk {
namespace {

constexpr int THREADS = 256, PRODUCT_ROWS = 1024, PAIR_ROWS = 256; // of a cluster in training/product.cu

// What is added to a product waits in `out`, halved. With beta = 1 cuBLAS may round the product before it adds.
constexpr float BETA = 2;

// Starts `out` [rows, width] off as the biases, or adds them to a residual.
template <typename T, typename Out>
__global__ void __launch_bounds__(THREADS) bias_kernel(Out *out, const gk_linear_params p, int width) {
    int column = blockIdx.x * THREADS + threadIdx.x;
    if (column >= width) return;
    const float bias = Column<T>(p, column).offset();
    for (int64_t row = blockIdx.y; row < p.rows; row += gridDim.y) {
        Out &y = out[row * width + column];
        y = static_cast<Out>(p.kind == GK_LINEAR_RESIDUAL ? static_cast<float>(y) + bias : bias / BETA);
    }
}

// `both` is [rows, 2 n]: the gate, then the up projection.
template <typename T>
__global__ void __launch_bounds__(THREADS) swiglu_kernel(T *out, const T *both, int n, gk_activation activation) {
    const int column = (blockIdx.y * THREADS + threadIdx.x) * 8;
    out += static_cast<int64_t>(blockIdx.x) * n, both += static_cast<int64_t>(blockIdx.x) * 2 * n;
    wait_previous_kernel();
    if (n % 8 != 0) {
        for (int i = column; i < min(n, column + 8); i++) out[i] = swiglu<T>(both[i], both[n + i], activation);
    } else if (column < n) {
        float gate[8], up[8];
        load8(gate, both + column), load8(up, both + n + column);
#pragma unroll
        for (int i = 0; i < 8; i++) gate[i] = swiglu<T>(gate[i], up[i], activation);
        store8(out + column, gate);
    }
}

template <typename T, typename Out> gk_status side_by_side(gk_context *ctx, Out *out, const gk_linear_params &p) {
    int width = 0;
    bool biased = false;
    for (int i = 0; i < p.count; i++) width += p.matrices[i].n, biased |= p.matrices[i].bias != nullptr;
    dim3 grid(ceil_div(width, THREADS), min(p.rows, ctx->processors));
    if (biased) GK_TRY(launch(ctx, bias_kernel<T, Out>, {"bias", grid, THREADS}, out, p, width));
    const bool adds = p.kind == GK_LINEAR_RESIDUAL;
    const float beta = adds ? 1 : BETA;
    for (int i = 0; i < p.count; out += p.matrices[i++].n) {
        const gk_matrix &m = p.matrices[i];
        auto add = [&](const void *x, const void *weight, int k, float alpha, float kept) {
            const gk_multiply_params gemm = {{out, width, std::is_same_v<Out, float>},
                                             {const_cast<void *>(x), k},
                                             {const_cast<void *>(weight), k},
                                             p.scratch,
                                             p.rows,
                                             m.n,
                                             k,
                                             alpha,
                                             kept,
                                             false,
                                             false,
                                             p.dtype};
            return cublas_gemm(ctx, &gemm);
        };
        // The small term first, while rounding still keeps it.
        if (p.rank > 0) GK_TRY(add(p.low, m.adapter, p.rank, 1 / beta, adds || biased ? 1 : 0));
        GK_TRY(add(p.x, m.weight, p.k, 1, adds || biased || p.rank > 0 ? beta : 0));
    }
    return GK_OK;
}

template <typename T> gk_status by_cublas(gk_context *ctx, const gk_linear_params &p) {
    if (gk_output_dtype(&p) == GK_F32) return side_by_side<T>(ctx, static_cast<float *>(p.out), p);
    if (p.kind == GK_LINEAR_CONCAT) return side_by_side<T>(ctx, static_cast<T *>(p.out), p);
    T *both = reinterpret_cast<T *>(static_cast<char *>(p.scratch) + CUBLAS_WORKSPACE_BYTES);
    GK_TRY(side_by_side<T>(ctx, both, p));
    int n = p.matrices[0].n;
    return launch(ctx, swiglu_kernel<T>, {"swiglu", dim3(p.rows, ceil_div(n, 8 * THREADS)), THREADS, 0, ctx->capturing},
                  static_cast<T *>(p.out), static_cast<const T *>(both), n, p.activation);
}

// The training pass's kernel saves cuBLAS's extra passes, unless too much of its last tiles is padding.
bool as_product(gk_product_params &product, const gk_context *ctx, const gk_linear_params &p) {
    const bool gated = p.kind == GK_LINEAR_SWIGLU;
    product = {p.out, p.x, {{}, {}, p.count}};
    for (int i = 0; i < p.count; i++) {
        if (p.matrices[i].bias) product.bias = p.scratch;
        product.weights.parts[i] = p.matrices[i].weight;
        product.n += product.weights.rows[i] = p.matrices[i].n;
    }
    product.rows = p.rows, product.k = p.k, product.dtype = p.dtype;
    product.finish = gated ? GK_FINISH_GATE : GK_FINISH_STORE;
    if (gated) product.gate = {nullptr, p.out, nullptr, nullptr, p.rows, p.matrices[0].n, p.activation, p.dtype};
    const bool fills = p.rows >= PRODUCT_ROWS || (p.rows - 1) % PAIR_ROWS >= PAIR_ROWS / 2;
    return fills && p.rank == 0 && p.count > 1 && gk_output_width(&p) % 8 == 0 && fuses(ctx, &product);
}

template <typename T>
__global__ void __launch_bounds__(THREADS) stack_biases_kernel(const gk_linear_params p, int width) {
    const int column = blockIdx.x * THREADS + threadIdx.x;
    if (column < width) static_cast<T *>(p.scratch)[column] = static_cast<T>(Column<T>(p, column).offset());
}

gk_status by_product(gk_context *ctx, const gk_product_params &fused, const gk_linear_params &p) {
    if (fused.bias) {
        const Launch shape = {"bias", dim3(ceil_div(fused.n, THREADS)), THREADS};
        GK_TRY(with_dtype(p.dtype, [&](auto element) {
            return launch(ctx, stack_biases_kernel<decltype(element)>, shape, p, fused.n);
        }));
    }
    return product(ctx, &fused);
}

} // namespace

size_t linear_scratch(int64_t rows, int64_t, int64_t swiglu_n) {
    return CUBLAS_WORKSPACE_BYTES + rows * 2 * swiglu_n * sizeof(uint16_t);
}

gk_status linear(gk_context *ctx, const gk_linear_params *p) {
    if (gk_is_hoppers(p->tiling)) return fused_linear(ctx, *p);
    if (p->matrices[0].quantised.table) return quantised_linear(ctx, *p);
    if (p->tiling.route == GK_ROUTE_PORTABLE) return portable::linear(ctx, *p);
    if (gk_product_params fused; as_product(fused, ctx, *p)) return by_product(ctx, fused, *p);
    return with_dtype(p->dtype, [&](auto element) { return by_cublas<decltype(element)>(ctx, *p); });
}

} // namespace gk
