// Tensor maps, shared tiles, queues and warpgroup products for the Hopper DualKV kernels.
//
// Both kernels have one block on each processor. Warpgroup 0 moves data and gives up its registers;
// warpgroups 1 and 2 compute, 64 rows each.
#pragma once

#include "cuda/ptx_hopper.cuh"
#include "cuda/tensor_map.cuh"
#include "math.cuh"

namespace gk::dualkv {

constexpr int MATH_THREADS = 2 * WARPGROUP;
constexpr int HOPPER_THREADS = WARPGROUP + MATH_THREADS;
constexpr int PANEL = 64; // elements in a swizzled row of 128 bytes

// Describes x for copies of `box_tokens` by `box_heads` rows, one panel wide.
inline gk_status map_tensor(gk_context *ctx, CUtensorMap *map, const gk_dualkv_params &p, const gk_strided &x,
                            int heads, int box_tokens, int box_heads = 1) {
    // The stride of a dimension of size 1 is arbitrary, and may not suit the driver.
    auto bytes = [&](int size, int64_t stride) {
        return static_cast<cuuint64_t>(2 * (size > 1 ? stride : p.head_dim));
    };
    cuuint64_t sizes[] = {cuuint64_t(p.head_dim), cuuint64_t(heads), cuuint64_t(p.tokens)};
    cuuint64_t strides[] = {bytes(heads, x.head_stride), bytes(p.tokens, x.token_stride)};
    cuuint32_t box[] = {PANEL, cuuint32_t(box_heads), cuuint32_t(box_tokens)};
    return encode_map(ctx, map, x.data, sizes, strides, box);
}

// The same in every lane, in a way that the compiler can see: descriptors live in uniform registers.
__device__ __forceinline__ int warp_index() { return __shfl_sync(ALL_LANES, static_cast<int>(threadIdx.x) / WARP, 0); }

// A ROWS x WIDTH tile in shared memory.
template <int ROWS, int WIDTH> struct alignas(1024) Panels {
    uint16_t data[WIDTH / PANEL][ROWS][PANEL];

    __device__ __forceinline__ void fetch(const CUtensorMap &map, int token, int head, Barrier &done) {
#pragma unroll
        for (int panel = 0; panel < WIDTH / PANEL; panel++) {
            copy_box_async(data[panel], map, panel * PANEL, head, token, done);
        }
    }

    // The operand of a product, 16 of the inner dimension at a time.
    template <bool TRANSPOSED> struct View {
        static constexpr int SLICES = (TRANSPOSED ? ROWS : WIDTH) / 16;
        uint32_t low;
        __device__ __forceinline__ Operand<TRANSPOSED> operator[](int slice) const {
            return {low + (TRANSPOSED ? slice * 16 * 8 : slice / 4 * ROWS * 8 + slice % 4 * 2)};
        }
    };

    // The product runs along the rows, from row `first` on; or down the columns, from panel `first` on.
    __device__ __forceinline__ View<false> rows(int first = 0) const { return {describe(data[0][first])}; }
    __device__ __forceinline__ View<true> columns(int first = 0) const { return {describe(data[first])}; }

  private:
    static __device__ __forceinline__ uint32_t describe(const void *start) {
        return (shared_address(start) & 0x3ffff) / 16 | ROWS * 8 << 16;
    }
};

// Starts c = a b, plus c if ADD, as one group of products. `a` is a view or an array of registers.
template <typename T, bool ADD, int N, typename A, typename B>
__device__ __forceinline__ void start_product(float (&c)[N][4], const A &a, B b) {
    if constexpr (ADD) pin(c);
    begin_products();
    product_async<T, ADD>(c, a[0], b[0]);
#pragma unroll
    for (int slice = 1; slice < B::SLICES; slice++) product_async<T, true>(c, a[slice], b[slice]);
    commit_products();
}

// The barriers of a ring of buffers. Each side counts its uses: use n takes buffer n % STAGES.
template <int STAGES> struct Ring {
    Barrier full[STAGES], empty[STAGES];

    __device__ __forceinline__ void init(int writers, int readers) {
        for (int stage = 0; stage < STAGES; stage++) full[stage].init(writers), empty[stage].init(readers);
    }

    // Waits until the buffer may be written, and returns the barrier that announces its contents.
    __device__ __forceinline__ Barrier &claim(uint32_t use) {
        empty[use % STAGES].wait(~(use / STAGES) & 1);
        return full[use % STAGES];
    }

    __device__ __forceinline__ void wait(uint32_t use) { full[use % STAGES].wait(use / STAGES & 1); }
    __device__ __forceinline__ void release(uint32_t use) { empty[use % STAGES].arrive(); }
};

} // namespace gk::dualkv
