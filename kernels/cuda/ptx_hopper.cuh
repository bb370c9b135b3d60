// Wrappers for the PTX that only sm_90a has. Built for another chip, a kernel that uses them traps: returning would
// pass its unwritten output off as a result.
#pragma once

#include <cuda.h> // for CUtensorMap; the driver is not linked

#include "ptx.cuh"

#if defined(__CUDA_ARCH_FEAT_SM90_ALL) || !defined(__CUDA_ARCH__)
#define GK_HOPPER_CODE 1
#else
#define GK_HOPPER_CODE 0
#endif

namespace gk {

constexpr int WARPGROUP = 128;

// ---- Registers and barriers ----

template <int COUNT> __device__ __forceinline__ void shrink_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT> __device__ __forceinline__ void grow_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

__device__ __forceinline__ void named_barrier_arrive(int id, int threads) {
    asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// True in one lane. The compiler then knows that what it guards is uniform.
__device__ __forceinline__ bool one_lane() {
    uint32_t chosen;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(chosen));
    return chosen;
}

// Waits for the end of the phase with this parity. On a new barrier, parity 1 has already ended.
__device__ __forceinline__ void wait_phase(uint32_t barrier, uint32_t parity) {
    asm volatile("{\n"
                 ".reg .pred ended;\n"
                 "again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
                 "@!ended bra again;\n"
                 "}" ::"r"(barrier),
                 "r"(parity)
                 : "memory");
}

__device__ __forceinline__ void arrive_at(uint32_t barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

__device__ __forceinline__ void arrive_at(uint32_t barrier, uint32_t times) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(times) : "memory");
}

__device__ __forceinline__ void expect_at(uint32_t barrier, uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// An mbarrier. A phase ends when all arrivals, and all bytes announced with them, have come.
struct Barrier {
    uint64_t state;

    __device__ __forceinline__ void init(int arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
    }

    __device__ __forceinline__ void arrive() { arrive_at(shared_address(this)); }
    __device__ __forceinline__ void arrive_expecting(uint32_t bytes) { expect_at(shared_address(this), bytes); }
    __device__ __forceinline__ void wait(uint32_t parity) { wait_phase(shared_address(this), parity); }
};

// Orders this thread's ordinary accesses with those of the copy engine and wgmma.
__device__ __forceinline__ void fence_async_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
__device__ __forceinline__ void fence_async_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

__device__ __forceinline__ void store_release(uint32_t *to, uint32_t value) {
    asm volatile("st.release.gpu.global.u32 [%0], %1;" ::"l"(to), "r"(value) : "memory");
}

// Stores four 8x8 matrices; lane l gives the address of row l % 8 of matrix l / 8.
__device__ __forceinline__ void store_matrices(uint32_t row, const uint32_t (&r)[4]) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), "r"(r[0]), "r"(r[1]),
                 "r"(r[2]), "r"(r[3])
                 : "memory");
}

// ---- Clusters ----

// Lets the cluster's other blocks use the barriers that this thread has made, after the next cluster_barrier().
__device__ __forceinline__ void publish_barriers() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Orders no writes, which saves a fence.
__device__ __forceinline__ void cluster_barrier() {
    asm volatile("barrier.cluster.arrive.relaxed.aligned;\nbarrier.cluster.wait.aligned;" ::: "memory");
}

// The place in another block's shared memory that matches `address` in ours.
__device__ __forceinline__ uint32_t in_block(uint32_t address, int block) {
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(block));
    return address;
}

// `barrier` is from in_block().
__device__ __forceinline__ void arrive_in_cluster(uint32_t barrier) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Starts a store to a block of the cluster. Its 16 bytes count towards that block's barrier.
__device__ __forceinline__ void send_async(uint32_t to, float4 x, uint32_t barrier) {
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(to),
        "f"(x.x), "f"(x.y), "f"(x.z), "f"(x.w), "r"(barrier)
        : "memory");
}

// ---- The copy engine ----

__device__ __forceinline__ void prefetch_map(const CUtensorMap &map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// As copy_box_async below, for a matrix.
__device__ __forceinline__ void copy_box_async(uint32_t to, const CUtensorMap &map, int x, int y, uint32_t barrier,
                                               uint64_t policy) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
                 "[%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
                 "l"(&map), "r"(x), "r"(y), "r"(barrier), "l"(policy)
                 : "memory");
}

// The same to one place in the cluster's `blocks`, a bit for each. Each block's barrier counts the bytes.
__device__ __forceinline__ void copy_box_to_blocks(uint32_t to, const CUtensorMap &map, int x, int y, uint32_t barrier,
                                                   uint16_t blocks, uint64_t policy) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 ".L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5, %6;" ::"r"(to),
                 "l"(&map), "r"(x), "r"(y), "r"(barrier), "h"(blocks), "l"(policy)
                 : "memory");
}

// And in a cluster of two, to both.
__device__ __forceinline__ void copy_box_to_pair(uint32_t to, const CUtensorMap &map, int x, int y, uint32_t barrier) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
                 "[%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
                 "l"(&map), "r"(x), "r"(y), "r"(barrier), "h"(uint16_t{3})
                 : "memory");
}

__device__ __forceinline__ void copy_box_to_pair(uint32_t to, const CUtensorMap &map, int x, int y, int z,
                                                 uint32_t barrier) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
                 "[%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
                 "l"(&map), "r"(x), "r"(y), "r"(z), "r"(barrier), "h"(uint16_t{3})
                 : "memory");
}

// Starts copying the map's box at (x, y, z). What lies outside the tensor becomes zeros, and is counted.
__device__ __forceinline__ void copy_box_async(void *to, const CUtensorMap &map, int x, int y, int z, Barrier &done) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {%2, %3, %4}], [%5];" ::"r"(shared_address(to)),
                 "l"(&map), "r"(x), "r"(y), "r"(z), "r"(shared_address(&done))
                 : "memory");
}

__device__ __forceinline__ void copy_bytes_async(void *to, const void *from, uint32_t bytes, Barrier &done) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                     shared_address(to)),
                 "l"(from), "r"(bytes), "r"(shared_address(&done))
                 : "memory");
}

// Starts adding shared floats to global ones, atomically.
__device__ __forceinline__ void add_floats_async(float *to, const void *from, uint32_t bytes) {
    asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;\n"
                 "cp.async.bulk.commit_group;" ::"l"(to),
                 "r"(shared_address(from)), "r"(bytes)
                 : "memory");
}

__device__ __forceinline__ void wait_additions_read() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }
__device__ __forceinline__ void wait_additions_done() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

// ---- Warpgroup products ----

// Orders earlier register accesses before the products that follow.
__device__ __forceinline__ void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING> __device__ __forceinline__ void wait_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving accesses to x across a begin or a wait.
template <int N> __device__ __forceinline__ void pin(float (&x)[N][4]) {
#pragma unroll
    for (int i = 0; i < 4 * N; i++) asm volatile("" : "+f"(x[i / 4][i % 4])::"memory");
}

template <int N> __device__ __forceinline__ void pin(uint32_t (&x)[N][4]) {
#pragma unroll
    for (int i = 0; i < 4 * N; i++) asm volatile("" : "+r"(x[i / 4][i % 4])::"memory");
}

// A wgmma operand in shared memory: panels of 128-byte swizzled rows. Its rows run along the inner
// dimension, unless it is TRANSPOSED.
template <bool TRANSPOSED> struct Operand {
    uint32_t low; // of the descriptor: the address, and the distance between panels, in units of 16 bytes

    __device__ __forceinline__ uint64_t descriptor() const {
        constexpr uint64_t SWIZZLE_128 = uint64_t{1} << 62, EIGHT_ROWS = uint64_t{1024 / 16} << 32;
        return SWIZZLE_128 | EIGHT_ROWS | low;
    }
};

#define GK_FRAGMENT(n) "+f"(c[n][0]), "+f"(c[n][1]), "+f"(c[n][2]), "+f"(c[n][3])
#define GK_PAIR(n) GK_FRAGMENT(n), GK_FRAGMENT(n + 1)
#define GK_RESULT_16 GK_PAIR(0)
#define GK_RESULT_32 GK_RESULT_16, GK_PAIR(2)
#define GK_RESULT_48 GK_RESULT_32, GK_PAIR(4)
#define GK_RESULT_64 GK_RESULT_48, GK_PAIR(6)
#define GK_RESULT_80 GK_RESULT_64, GK_PAIR(8)
#define GK_RESULT_96 GK_RESULT_80, GK_PAIR(10)
#define GK_RESULT_128 GK_RESULT_96, GK_PAIR(12), GK_PAIR(14)
#define GK_RESULT_160 GK_RESULT_128, GK_PAIR(16), GK_PAIR(18)
#define GK_RESULT_192 GK_RESULT_160, GK_PAIR(20), GK_PAIR(22)
#define GK_RESULT_256 GK_RESULT_192, GK_PAIR(24), GK_PAIR(26), GK_PAIR(28), GK_PAIR(30)
#define GK_NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define GK_NAMES_32 GK_NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define GK_NAMES_48 GK_NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define GK_NAMES_64 GK_NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define GK_NAMES_80 GK_NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define GK_NAMES_96 GK_NAMES_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define GK_NAMES_128 GK_NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define GK_NAMES_160 GK_NAMES_128 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
#define GK_NAMES_192 GK_NAMES_160 ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define GK_NAMES_224                                                                                                   \
    GK_NAMES_192 ", %96, %97, %98, %99, %100, %101, %102, %103"                                                        \
                 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define GK_NAMES_256                                                                                                   \
    GK_NAMES_224 ", %112, %113, %114, %115, %116, %117, %118, %119"                                                    \
                 ", %120, %121, %122, %123, %124, %125, %126, %127"
#define GK_WGMMA_OF(type, n, operands, ...)                                                                            \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" GK_NAMES_##n "}, " operands ";"  \
                 : GK_RESULT_##n                                                                                       \
                 : __VA_ARGS__)
#define GK_WGMMA(...)                                                                                                  \
    if constexpr (std::is_same_v<T, __half>) {                                                                         \
        GK_WGMMA_OF("f16", __VA_ARGS__);                                                                               \
    } else {                                                                                                           \
        GK_WGMMA_OF("bf16", __VA_ARGS__);                                                                              \
    }

// Starts c[64 x 8N] = a[64 x 16] b[16 x 8N], plus c if ADD.
template <typename T, bool ADD, int N, bool A, bool B>
__device__ __forceinline__ void product_async(float (&c)[N][4], Operand<A> a, Operand<B> b) {
#define GK_INPUTS "l"(a.descriptor()), "l"(b.descriptor()), "n"(int{ADD}), "n"(int{A}), "n"(int{B})
    if constexpr (N == 2) {
        GK_WGMMA(16, "%8, %9, %10, 1, 1, %11, %12", GK_INPUTS)
    } else if constexpr (N == 4) {
        GK_WGMMA(32, "%16, %17, %18, 1, 1, %19, %20", GK_INPUTS)
    } else if constexpr (N == 6) {
        GK_WGMMA(48, "%24, %25, %26, 1, 1, %27, %28", GK_INPUTS)
    } else if constexpr (N == 8) {
        GK_WGMMA(64, "%32, %33, %34, 1, 1, %35, %36", GK_INPUTS)
    } else if constexpr (N == 10) {
        GK_WGMMA(80, "%40, %41, %42, 1, 1, %43, %44", GK_INPUTS)
    } else if constexpr (N == 12) {
        GK_WGMMA(96, "%48, %49, %50, 1, 1, %51, %52", GK_INPUTS)
    } else if constexpr (N == 16) {
        GK_WGMMA(128, "%64, %65, %66, 1, 1, %67, %68", GK_INPUTS)
    } else if constexpr (N == 20) {
        GK_WGMMA(160, "%80, %81, %82, 1, 1, %83, %84", GK_INPUTS)
    } else if constexpr (N == 24) {
        GK_WGMMA(192, "%96, %97, %98, 1, 1, %99, %100", GK_INPUTS)
    } else {
        static_assert(N == 32);
        GK_WGMMA(256, "%128, %129, %130, 1, 1, %131, %132", GK_INPUTS)
    }
#undef GK_INPUTS
}

// The same with a in registers, which must not change until the product is waited for.
template <typename T, bool ADD, int N, bool B>
__device__ __forceinline__ void product_async(float (&c)[N][4], const uint32_t (&a)[4], Operand<B> b) {
#define GK_INPUTS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.descriptor()), "n"(int{ADD}), "n"(int{B})
    if constexpr (N == 8) {
        GK_WGMMA(64, "{%32, %33, %34, %35}, %36, %37, 1, 1, %38", GK_INPUTS)
    } else {
        GK_WGMMA(128, "{%64, %65, %66, %67}, %68, %69, 1, 1, %70", GK_INPUTS)
    }
#undef GK_INPUTS
}

} // namespace gk
