/* The vectors of AVX-512. The includer has defined TARGET. */
#include <immintrin.h>

#define LANES 16
#define TILE_INPUTS 4 /* as many as leave a tile's sums in registers */
#define DOT_INPUTS 4
#define AVX512 "avx512f,avx512bw,avx512dq,avx512vl,avx2,fma"
typedef float Vector __attribute__((vector_size(64)));

INLINE Vector load_bfloat16(const uint16_t *data) {
    return (Vector)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)data)), 16);
}

INLINE Vector load_int8(const int8_t *data) {
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const void *)data)));
}

INLINE float sum_lanes(Vector vector) { return _mm512_reduce_add_ps(vector); }

INLINE void sum_each_of_four(const Vector *v, float *out) {
    Vector ab = _mm512_unpacklo_ps(v[0], v[1]) + _mm512_unpackhi_ps(v[0], v[1]);
    Vector cd = _mm512_unpacklo_ps(v[2], v[3]) + _mm512_unpackhi_ps(v[2], v[3]);
    Vector abcd = _mm512_shuffle_ps(ab, cd, 0x44) + _mm512_shuffle_ps(ab, cd, 0xee); /* in each quarter */
    __m256 half = _mm512_castps512_ps256(abcd) + _mm512_extractf32x8_ps(abcd, 1);
    _mm_storeu_ps(out, _mm256_castps256_ps128(half) + _mm256_extractf128_ps(half, 1));
}

static bool has_avx512(void) {
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}
