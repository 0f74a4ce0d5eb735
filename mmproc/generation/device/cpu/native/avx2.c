/* The loops for x86 with AVX2. */
#include "cpu.h"

#ifdef __x86_64__
#include <immintrin.h>

#define LANES 8
#define TILE_INPUTS 2 /* as many as leave a tile's sums in registers */
#define DOT_INPUTS 3  /* the same for a tile of dot products, which has fewer outputs */
#define TARGET __attribute__((target("avx2,fma")))
typedef float Vector __attribute__((vector_size(32)));

INLINE Vector load_bfloat16(const uint16_t *data) {
    return (Vector)_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)data)), 16);
}

INLINE Vector load_int8(const int8_t *data) {
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const void *)data)));
}

INLINE float sum_lanes(Vector vector) {
    __m128 four = _mm256_castps256_ps128(vector) + _mm256_extractf128_ps(vector, 1);
    __m128 two = four + _mm_movehl_ps(four, four);
    return two[0] + two[1];
}

INLINE void sum_each_of_four(const Vector *v, float *out) {
    Vector abcd = _mm256_hadd_ps(_mm256_hadd_ps(v[0], v[1]), _mm256_hadd_ps(v[2], v[3])); /* in each half */
    _mm_storeu_ps(out, _mm256_castps256_ps128(abcd) + _mm256_extractf128_ps(abcd, 1));
}

#include "loops.h"

EXPORT const Loops *mmproc_avx2_loops(void) {
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") ? &LOOPS : NULL;
}
#else
EXPORT const Loops *mmproc_avx2_loops(void) { return NULL; }
#endif
