/* The inner loops for AVX2 with FMA. */
#include "simd.h"

#ifdef __x86_64__
#define LANES 8
#define TARGET __attribute__((target("avx2,fma")))
#include "table.h"

const gk_simd gk_simd_avx2 = SIMD_TABLE("AVX2");
#endif
