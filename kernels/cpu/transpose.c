/* Transposes a small fp32 matrix in 4 x 4 squares, which every processor has shuffles for. */
#include "cpu.h"

enum { SIDE = 4 };
typedef float quad __attribute__((vector_size(SIDE * sizeof(float))));

static inline quad zip_low(quad a, quad b) { return (quad){a[0], b[0], a[1], b[1]}; }
static inline quad zip_high(quad a, quad b) { return (quad){a[2], b[2], a[3], b[3]}; }

static inline void transpose_square(float *to, int64_t to_stride, const float *from, int64_t from_stride) {
    quad in[SIDE];
    for (int i = 0; i < SIDE; i++) memcpy(&in[i], from + i * from_stride, sizeof(quad));
    quad even_low = zip_low(in[0], in[2]), odd_low = zip_low(in[1], in[3]);
    quad even_high = zip_high(in[0], in[2]), odd_high = zip_high(in[1], in[3]);
    quad out[SIDE] = {zip_low(even_low, odd_low), zip_high(even_low, odd_low), zip_low(even_high, odd_high),
                      zip_high(even_high, odd_high)};
    for (int i = 0; i < SIDE; i++) memcpy(to + i * to_stride, &out[i], sizeof(quad));
}

void gk_transpose(float *to, int64_t to_stride, const float *from, int64_t from_stride, int64_t rows, int64_t columns) {
    int64_t whole_rows = rows / SIDE * SIDE, whole_columns = columns / SIDE * SIDE;
    for (int64_t c = 0; c < whole_columns; c += SIDE)
        for (int64_t r = 0; r < whole_rows; r += SIDE)
            transpose_square(to + c * to_stride + r, to_stride, from + r * from_stride + c, from_stride);
    for (int64_t c = 0; c < columns; c++)
        for (int64_t r = c < whole_columns ? whole_rows : 0; r < rows; r++)
            to[c * to_stride + r] = from[r * from_stride + c];
}
