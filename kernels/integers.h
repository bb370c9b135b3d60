/* Integer helpers for the engine and the CPU back end. */
#ifndef GK_INTEGERS_H
#define GK_INTEGERS_H

#include <stdint.h>

static inline int64_t gk_min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t gk_max(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t gk_ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
static inline int64_t gk_round_up(int64_t a, int64_t b) { return gk_ceil_div(a, b) * b; }

#endif
