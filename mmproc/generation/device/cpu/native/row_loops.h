/* The loops over rows of activations: conversions, norms, activation functions and products. */
#include <math.h>

#define TILE_OUTPUTS 4
#define PREFETCH_BYTES 16384 /* the hardware's own prefetcher stops at the end of each page */

TARGET static void widen(const void *in, Type type, float *out, size_t count) {
    for (size_t i = 0; i < count; i++) out[i] = load_one(in, type, i);
}

TARGET static void narrow(const float *in, void *out, Type type, size_t count) {
    if (type == FLOAT32) {
        if (count) memcpy(out, in, count * sizeof(float)); /* an empty tensor has no address */
        return;
    }
    for (size_t i = 0; i < count; i++) {
        uint32_t bits;
        memcpy(&bits, in + i, sizeof bits);
        uint32_t nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
        ((uint16_t *)out)[i] = (bits & 0x7fffffff) > 0x7f800000 ? 0x7fc0 : nearest_even; /* NaN stays NaN */
    }
}

TARGET static void normalize(const Norm *norm, const float *in, float *out, int size) {
    Vector squares = {0};
    int i = 0;
    for (; i + LANES <= size; i += LANES) squares += load(in, FLOAT32, i) * load(in, FLOAT32, i);
    float total = sum_lanes(squares);
    for (; i < size; i++) total += in[i] * in[i];

    const Norm each = *norm; /* a copy, which the compiler knows that `out` cannot change */
    float factor = 1 / sqrtf(total / size + each.epsilon);
    for (i = 0; i < size; i++) out[i] = in[i] * factor * (load_one(each.weight, each.type, i) + each.offset);
}

/* Both functions are x · sigmoid(y). */
INLINE Vector activated(Activation activation, Vector x) {
    Vector y = activation == SILU ? x : 1.59576912f * (x + 0.044715f * x * x * x);
    return x / (1 + exponential(-larger(splat(-60), y)));
}

TARGET static void activate(Activation activation, float *values, const float *factors, size_t count) {
    size_t i = 0;
    for (; i + LANES <= count; i += LANES) store(values + i, activated(activation, load(values, FLOAT32, i)));
    for (; i < count; i++) values[i] = activated(activation, splat(values[i]))[0];
    if (factors)
        for (i = 0; i < count; i++) values[i] *= factors[i];
}

/* Rows of weights, such as a linear layer's or a page's keys. */
typedef struct {
    const void *data;
    size_t stride;
    int count, size;
} Rows;

typedef struct {
    const char *next;
    size_t step; /* in bytes */
} Prefetch;

/* The dot products of 1 or TILE_OUTPUTS rows of weights with `count` rows of `in`, all of whose sums stay in
   registers. Each sum is taken in the same order whatever the tile, so a batch changes no row's result. */
INLINE void dot_tile(Rows rows, Type type, int outputs, const float *in, int count, float *out, size_t out_stride,
                     Prefetch *prefetch) {
    Vector sums[DOT_INPUTS][TILE_OUTPUTS] = {0};
    int whole = rows.size / LANES * LANES;
    for (int k = 0; k < whole; k += LANES) {
        for (size_t line = 0; line < TILE_OUTPUTS * LANES * size_of(type); line += 64) {
            __builtin_prefetch(prefetch->next, 0, 2);
            prefetch->next += prefetch->step;
        }
        Vector inputs[DOT_INPUTS];
        for (int i = 0; i < count; i++) inputs[i] = load(in, FLOAT32, (size_t)i * rows.size + k);
        for (int j = 0; j < outputs; j++) {
            Vector weights = load(rows.data, type, j * rows.stride + k);
            for (int i = 0; i < count; i++) sums[i][j] = multiply_add(sums[i][j], weights, inputs[i], type);
        }
    }
    UNROLLED for (int i = 0; i < count; i++) {
        if (outputs == 1) out[i * out_stride] = sum_lanes(sums[i][0]);
        if (outputs == TILE_OUTPUTS) sum_each_of_four(sums[i], out + i * out_stride);
    }
    for (int k = whole; k < rows.size; k++)
        for (int i = 0; i < count; i++)
            for (int j = 0; j < outputs; j++)
                out[i * out_stride + j] += load_one(rows.data, type, j * rows.stride + k) * in[i * rows.size + k];
}

/* Every row of `in` against a few rows of weights, in tiles that leave no row alone. Only the first has to read
   the weights from memory, so all share in prefetching the next ones, which then overlaps with all the arithmetic. */
INLINE void dot_strip(Rows rows, Type type, int outputs, const float *in, int count, float *out, size_t stride) {
    if (!count) return;
    int tiles = DIVIDE_UP(count, DOT_INPUTS);
    const int step = MIN(64, TILE_OUTPUTS * LANES * size_of(type));
    Prefetch prefetch = {(const char *)rows.data + PREFETCH_BYTES, DIVIDE_UP(step, tiles)};
    for (int size; count; count -= size, tiles--, in += (size_t)size * rows.size, out += size * stride) {
        size = count > (tiles - 1) * DOT_INPUTS + 1 || tiles == 1 ? MIN(count, DOT_INPUTS) : DOT_INPUTS - 1;
        if (size == 1) dot_tile(rows, type, outputs, in, 1, out, stride, &prefetch);
        if (size == 2) dot_tile(rows, type, outputs, in, 2, out, stride, &prefetch);
        if (size == 3) dot_tile(rows, type, outputs, in, 3, out, stride, &prefetch);
        if (size == 4 && DOT_INPUTS == 4) dot_tile(rows, type, outputs, in, DOT_INPUTS, out, stride, &prefetch);
    }
}

INLINE void dot_typed(Rows rows, Type type, const float *in, int count, float *out, size_t stride) {
    int j = 0;
    for (; j + TILE_OUTPUTS <= rows.count; j += TILE_OUTPUTS) {
        dot_strip(rows, type, TILE_OUTPUTS, in, count, out + j, stride);
        rows.data = element(rows.data, type, TILE_OUTPUTS * rows.stride);
    }
    for (; j < rows.count; j++) {
        dot_strip(rows, type, 1, in, count, out + j, stride);
        rows.data = element(rows.data, type, rows.stride);
    }
}

/* out[i · stride + j] is row i of `in` times row j of `rows`. Constant types give each its own loop.
   If the weights are PAIRS, so is `in`, and their rows are whole vectors. */
TARGET static void dot_rows(Rows rows, Type type, const float *in, int count, float *out, size_t stride) {
    if (type == FLOAT32) dot_typed(rows, FLOAT32, in, count, out, stride);
    if (type == BFLOAT16) dot_typed(rows, BFLOAT16, in, count, out, stride);
    if (type == INT8) dot_typed(rows, INT8, in, count, out, stride);
    if (type == PAIRS && HAS_PAIRS) dot_typed(rows, PAIRS, in, count, out, stride);
}

TARGET static void multiply_range(const Linear *linear, int start, int stop, const float *in, int count,
                                  float *out) {
    const Linear each = *linear;
    Rows rows = {element(each.weight, each.type, (size_t)start * each.inputs), each.inputs, stop - start, each.inputs};
    dot_rows(rows, each.type, in, count, out + start, each.outputs);
    for (int i = 0; i < count; i++, out += each.outputs) {
        if (each.scales)
            for (int j = start; j < stop; j++) out[j] *= each.scales[j];
        if (each.bias)
            for (int j = start; j < stop; j++) out[j] += load_one(each.bias, each.bias_type, j);
    }
}
