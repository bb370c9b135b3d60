/* The inner loops for any processor. */
#include "simd_table.h"

const gk_simd gk_simd_baseline = SIMD_TABLE("portable");
