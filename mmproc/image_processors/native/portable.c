/* The inner loops in plain C, shaped so that compilers vectorise them for NEON, SSE2 and the like. */
#include "kernel.h"

#include <string.h>

#define PIXEL (3 * STRIP) /* bytes of one transposed pixel: a channel at a time, each with every row */
#define CHUNK 64

static inline uint8_t to_level(int32_t sum, int precision) {
    int16_t level = (int16_t)(sum >> precision); /* overshoot is far below 2^15 */
    return (uint8_t)MIN(MAX(level, 0), 255);
}

static inline void interleave_halves(const uint8_t *restrict in, uint8_t *restrict out) {
    for (int i = 0; i < STRIP * STRIP / 2; i++) {
        out[2 * i] = in[i];
        out[2 * i + 1] = in[STRIP * STRIP / 2 + i];
    }
}

/* Four perfect shuffles transpose 16 × 16 bytes. */
static inline void transpose(uint8_t *block) {
    uint8_t other[STRIP * STRIP];
    for (int i = 0; i < 2; i++) {
        interleave_halves(block, other);
        interleave_halves(other, block);
    }
}

static void read_columns(const uint8_t *const *in, int start, int stop, uint8_t *columns) {
    for (int x = start; x < stop; x += STRIP, columns += STRIP * STRIP) {
        if (stop - x >= STRIP)
            for (int y = 0; y < STRIP; y++) memcpy(columns + y * STRIP, in[y] + x, STRIP);
        else
            for (int y = 0; y < STRIP; y++) memcpy(columns + y * STRIP, in[y] + x, stop - x);
        transpose(columns);
    }
}

static inline void blend_columns(const uint8_t *restrict columns, const int16_t *weights, int count, int precision,
                                 uint8_t *restrict out) {
    int32_t sums[PIXEL];
    for (int i = 0; i < PIXEL; i++) sums[i] = 1 << (precision - 1);
    for (int k = 0; k < count; k++, columns += PIXEL)
        for (int i = 0; i < PIXEL; i++) sums[i] += weights[k] * columns[i];
    for (int i = 0; i < PIXEL; i++) out[i] = to_level(sums[i], precision);
}

/* Transposed, a strip's rows lie side by side and share each weight. */
static void horizontal(const uint8_t *const *in, uint8_t *const *out, int count, const Axis *axis, void *scratch) {
    uint8_t *columns = scratch, block[STRIP * STRIP] = {0};
    for (int x = 0; x < axis->out_size;) {
        Window window = next_window(axis, x);
        read_columns(in, 3 * window.left, 3 * window.right, columns);
        for (; x < window.stop; x += GROUP) {
            for (int i = 0; i < GROUP; i++) {
                Taps taps = axis->taps[x + i];
                blend_columns(columns + (size_t)(taps.first - window.left) * PIXEL, weights_from_first(axis, x + i),
                              taps.count, axis->precision, block + i * PIXEL);
            }
            transpose(block);
            for (int y = 0; y < count; y++) memcpy(out[y] + 3 * x, block + y * STRIP, STRIP);
        }
    }
}

static inline void blend_rows(const uint8_t *const *rows, const int16_t *weights, int count, int precision,
                              uint8_t *restrict out, int start, int size) {
    int32_t sums[CHUNK];
    for (int i = 0; i < size; i++) sums[i] = 1 << (precision - 1);
    for (int k = 0; k < count; k++) {
        const uint8_t *row = rows[k] + start;
        for (int i = 0; i < size; i++) sums[i] += weights[k] * row[i];
    }
    for (int i = 0; i < size; i++) out[start + i] = to_level(sums[i], precision);
}

static void vertical(const uint8_t *const *rows, const int16_t *weights, int count, int precision, uint8_t *out,
                     int size) {
    int x = 0;
    for (; x + CHUNK <= size; x += CHUNK) blend_rows(rows, weights, count, precision, out, x, CHUNK);
    blend_rows(rows, weights, count, precision, out, x, size - x);
}

static void normalize(const uint8_t *in, ptrdiff_t stride, const Layout *layout, float *out, size_t plane_stride) {
    int side = layout->patch_size;
    for (int c = 0; c < 3; c++) {
        float *restrict plane = out + c * plane_stride, mean = layout->mean[c], std = layout->std[c];
        for (ptrdiff_t y = 0; y < side; y++)
            for (int x = 0; x < side; x++) plane[y * side + x] = (in[y * stride + 3 * x + c] - mean) / std;
    }
}

const Path PORTABLE = {horizontal, vertical, normalize};
