/* The inner loops for any processor. */
#include "table.h"

const gk_simd gk_simd_baseline = SIMD_TABLE("portable");
