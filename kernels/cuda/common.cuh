// Conversions, reductions and the launcher that all CUDA ops use.
#pragma once

#include "kernels.h"

#include <cuda_runtime.h>

#include "ptx.cuh"

namespace gk {

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffffU;
constexpr float LOG2_E = 1.4426950408889634F;

template <typename I> __host__ __device__ constexpr I ceil_div(I a, I b) { return (a + b - 1) / b; }

template <typename T> __device__ __forceinline__ uint32_t pack2(float low, float high) {
    if constexpr (std::is_same_v<T, __half>) {
        __half2_raw pair = __floats2half2_rn(low, high);
        return pair.x | static_cast<uint32_t>(pair.y) << 16;
    } else {
        __nv_bfloat162_raw pair = __floats2bfloat162_rn(low, high);
        return pair.x | static_cast<uint32_t>(pair.y) << 16;
    }
}

template <typename T> __device__ __forceinline__ float2 unpack2(uint32_t bits) {
    if constexpr (std::is_same_v<T, __half>) {
        return __half22float2(__half2_raw{static_cast<uint16_t>(bits), static_cast<uint16_t>(bits >> 16)});
    } else {
        return make_float2(__uint_as_float(bits << 16), __uint_as_float(bits & 0xffff0000U));
    }
}

// Attention takes its weights against a whole power of two. They then round alike however the keys are tiled, so
// decoding and training agree. What rounding adds to the greatest weight goes into the total too, so that
// a lone key's value still comes out exactly.
template <typename T> __device__ __forceinline__ float rounding_of(float weight) {
    return static_cast<float>(static_cast<T>(weight)) - weight;
}

template <typename T> __device__ __forceinline__ float2 load_gains2(gk_values from, int first) {
    const float2 x = from.wide
                         ? *reinterpret_cast<const float2 *>(static_cast<const float *>(from.data) + first)
                         : unpack2<T>(*reinterpret_cast<const uint32_t *>(static_cast<const T *>(from.data) + first));
    return from.from_one ? make_float2(x.x + 1, x.y + 1) : x;
}

template <typename T> __device__ __forceinline__ void unpack8(float (&x)[8], uint4 bits) {
    float2 a = unpack2<T>(bits.x), b = unpack2<T>(bits.y), c = unpack2<T>(bits.z), d = unpack2<T>(bits.w);
    x[0] = a.x, x[1] = a.y, x[2] = b.x, x[3] = b.y, x[4] = c.x, x[5] = c.y, x[6] = d.x, x[7] = d.y;
}

// Eight elements, in one 16-byte access.
template <typename T> __device__ __forceinline__ void load8(float (&x)[8], const T *from) {
    unpack8<T>(x, *reinterpret_cast<const uint4 *>(from));
}

__device__ __forceinline__ void load8(float (&x)[8], const float *from) {
    float4 a = *reinterpret_cast<const float4 *>(from), b = *reinterpret_cast<const float4 *>(from + 4);
    x[0] = a.x, x[1] = a.y, x[2] = a.z, x[3] = a.w, x[4] = b.x, x[5] = b.y, x[6] = b.z, x[7] = b.w;
}

template <typename T> __device__ __forceinline__ void load8(float (&x)[8], gk_values from, int64_t first) {
    if (from.wide) return load8(x, static_cast<const float *>(from.data) + first);
    load8(x, static_cast<const T *>(from.data) + first);
}

template <typename T> __device__ __forceinline__ void load_gains8(float (&x)[8], gk_values from, int first) {
    load8<T>(x, from, first);
    if (!from.from_one) return;
#pragma unroll
    for (int i = 0; i < 8; i++) x[i] += 1;
}

template <typename T> __device__ __forceinline__ void store8(T *to, const float (&x)[8]) {
    *reinterpret_cast<uint4 *>(to) =
        make_uint4(pack2<T>(x[0], x[1]), pack2<T>(x[2], x[3]), pack2<T>(x[4], x[5]), pack2<T>(x[6], x[7]));
}

__device__ __forceinline__ void store8(float *to, const float (&x)[8]) {
    *reinterpret_cast<float4 *>(to) = make_float4(x[0], x[1], x[2], x[3]);
    *reinterpret_cast<float4 *>(to + 4) = make_float4(x[4], x[5], x[6], x[7]);
}

// Byte offset of 16-byte `chunk` of `row` in a shared tile with rows of WIDTH 16-bit elements (64 or
// more). The XOR spreads the eight rows of an ldmatrix over all banks.
template <int WIDTH> __device__ __forceinline__ uint32_t swizzled(int row, int chunk) {
    return row * WIDTH * 2 + ((chunk ^ (row & 7)) << 4);
}

struct Sum {
    template <typename V> __device__ V operator()(V a, V b) const { return a + b; }
};

struct Max {
    __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
    __device__ uint64_t operator()(uint64_t a, uint64_t b) const { return a > b ? a : b; }
};

// Reduces each aligned group of LANES lanes; all of them get the result.
template <int LANES = WARP, typename V, typename Op> __device__ __forceinline__ V warp_reduce(V value, Op op) {
#pragma unroll
    for (int step = LANES / 2; step > 0; step /= 2) value = op(value, __shfl_xor_sync(ALL_LANES, value, step));
    return value;
}

// Every thread gets the result. `identity` leaves a value unchanged under `op`.
template <typename V, typename Op> __device__ __forceinline__ V block_reduce(V value, V identity, Op op) {
    __shared__ V per_warp[WARP];
    unsigned lane = threadIdx.x % WARP;
    value = warp_reduce(value, op);
    __syncthreads(); // the previous call's readers are done with per_warp
    if (lane == 0) per_warp[threadIdx.x / WARP] = value;
    __syncthreads();
    return warp_reduce(lane < blockDim.x / WARP ? per_warp[lane] : identity, op);
}

inline gk_status check(gk_context *ctx, cudaError_t error, const char *what) {
    if (error == cudaSuccess) return GK_OK;
    cudaGetLastError(); // so that a later call doesn't report it again
    if (error == cudaErrorNoKernelImageForDevice || error == cudaErrorUnsupportedPtxVersion) {
        return gk_fail(ctx, GK_UNSUPPORTED,
                       "this build has no code that the driver can load on sm_%d (%s): build grpokern again on this "
                       "machine, or with GRPOKERN_GPUS=sm_%d",
                       ctx->capability, cudaGetErrorString(error), ctx->capability);
    }
    gk_status status = error == cudaErrorMemoryAllocation ? GK_NO_MEMORY : GK_DEVICE_ERROR;
    return gk_fail(ctx, status, "%s: %s", what, cudaGetErrorString(error));
}

inline cudaStream_t stream_of(const gk_context *ctx) { return static_cast<cudaStream_t>(ctx->stream); }

// Whether the sm_90a code runs. Later chips get code made from the portable PTX, which has no
// dependent-launch wait.
inline bool on_hopper(const gk_context *ctx) { return ctx->capability == 90 && !ctx->portable; }

inline bool is_observed(const gk_context *ctx) { return ctx->observe && (ctx->capturing || ctx->observes_all); }

// The launch attribute came with CUDA 12.5, and an older driver can run a CUDA 12 build.
inline bool takes_carveout() {
    int driver = 0;
    return cudaDriverGetVersion(&driver) == cudaSuccess && driver >= 12050;
}

struct Launch {
    const char *name;
    dim3 grid;
    unsigned threads;
    size_t shared_bytes = 0;
    bool early = false; // may start before the previous kernel ends; it calls wait_previous_kernel()
    dim3 cluster = 1;   // blocks that share their shared memory
};

// Not inline: <map> and <mutex> would add a third to the time that a small file takes to compile.
gk_status allow_shared(gk_context *ctx, const void *kernel, const Launch &shape);

template <typename... Params, typename... Args>
gk_status launch(gk_context *ctx, void (*kernel)(Params...), const Launch &shape, const Args &...args) {
    if (shape.shared_bytes > 32 << 10) GK_TRY(allow_shared(ctx, reinterpret_cast<const void *>(kernel), shape));
    if (is_observed(ctx)) {
        cudaFuncAttributes used = {};
        GK_TRY(check(ctx, cudaFuncGetAttributes(&used, kernel), shape.name));
        const gk_event event = {nullptr, shape.name, used.numRegs, static_cast<int32_t>(used.localSizeBytes)};
        ctx->observe(ctx->user, &event);
    }
    cudaLaunchAttribute attributes[3] = {};
    unsigned count = 0;
    if (shape.early && on_hopper(ctx)) {
        attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
        attributes[count++].val.programmaticStreamSerializationAllowed = 1;
    }
    if (ctx->capturing && on_hopper(ctx) && takes_carveout()) { // kernels can overlap only if they divide L1 alike
        attributes[count].id = cudaLaunchAttributePreferredSharedMemoryCarveout;
        attributes[count++].val.sharedMemCarveout = cudaSharedmemCarveoutMaxShared;
    }
    if (shape.cluster.x * shape.cluster.y > 1) {
        attributes[count].id = cudaLaunchAttributeClusterDimension;
        attributes[count++].val.clusterDim = {shape.cluster.x, shape.cluster.y, 1};
    }
    cudaLaunchConfig_t config = {shape.grid,     dim3(shape.threads), shape.shared_bytes,
                                 stream_of(ctx), attributes,          count};
    return check(ctx, cudaLaunchKernelEx(&config, kernel, args...), shape.name);
}

// Calls body(T{}) with the element type of `dtype`.
template <typename Body> gk_status with_dtype(gk_dtype dtype, Body body) {
    return dtype == GK_F16 ? body(__half{}) : body(__nv_bfloat16{});
}

// What an attention kernel is built for. A plain one has heads of exactly D, all of it rotated, and no window. A
// general one takes the rest: any multiple of 16 up to D, padded with zeros on the chip.
template <int D_, bool GENERAL_> struct Head {
    static constexpr int D = D_;
    static constexpr bool GENERAL = GENERAL_;
    __host__ __device__ static constexpr int size(int head_dim) { return GENERAL ? head_dim : D; }
};

inline bool is_plain_size(int head_dim) { return head_dim == 64 || head_dim == 128; }

// These call body(T{}, Head{}).
template <typename Body> gk_status with_plain_head(gk_dtype dtype, int head_dim, Body body) {
    return with_dtype(dtype, [&](auto element) {
        return head_dim == 64 ? body(element, Head<64, false>{}) : body(element, Head<128, false>{});
    });
}

template <typename Body> gk_status with_general_head(gk_dtype dtype, int head_dim, Body body) {
    return with_dtype(dtype, [&](auto element) {
        const int slices = gk_head_slices(head_dim);
        return slices == 1   ? body(element, Head<GK_NARROW_HEAD, true>{})
               : slices == 2 ? body(element, Head<2 * GK_NARROW_HEAD, true>{})
                             : body(element, Head<GK_MAX_HEAD_DIM, true>{});
    });
}

template <typename Body> gk_status with_head(gk_dtype dtype, int head_dim, bool general, Body body) {
    return general ? with_general_head(dtype, head_dim, body) : with_plain_head(dtype, head_dim, body);
}

} // namespace gk
