/* The loops for any CPU, in vectors of 128 bits: NEON on ARM, and SSE2 on an old x86. */
#include "cpu.h"

#include <string.h>

#define LANES 4
#define TILE_INPUTS 4
#define DOT_INPUTS 4
#define TARGET
typedef float Vector __attribute__((vector_size(16)));

INLINE Vector load_bfloat16(const uint16_t *data) {
    typedef uint32_t Wide __attribute__((vector_size(16)));
    uint16_t __attribute__((vector_size(8))) halves;
    memcpy(&halves, data, sizeof halves);
    return (Vector)(__builtin_convertvector(halves, Wide) << 16);
}

INLINE Vector load_int8(const int8_t *data) {
    typedef int32_t Wide __attribute__((vector_size(16)));
    return __builtin_convertvector((Wide){data[0], data[1], data[2], data[3]}, Vector);
}

INLINE float sum_lanes(Vector vector) { return (vector[0] + vector[2]) + (vector[1] + vector[3]); }

INLINE void sum_each_of_four(const Vector *v, float *out) {
    for (int i = 0; i < 4; i++) out[i] = sum_lanes(v[i]);
}

#include "loops.h"

EXPORT const Loops *mmproc_portable_loops(void) { return &LOOPS; }
