/* The inner loops for AVX-512. */
#include "simd.h"

#ifdef __x86_64__
#define LANES 16
#define TARGET __attribute__((target("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl")))
#include "table.h"

const gk_simd gk_simd_avx512 = SIMD_TABLE("AVX-512");
#endif
