/* What the CPU kernels share. ../kernels.py mirrors the structures, and has checked all that is passed in. */
#ifndef MMPROC_CPU_H
#define MMPROC_CPU_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

#define EXPORT __attribute__((visibility("default")))
#define INLINE TARGET static inline __attribute__((always_inline)) /* each instruction set has its TARGET */
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define DIVIDE_UP(n, by) (((n) + (by) - 1) / (by))

#define SPAN 128       /* cached tokens in one task of paged attention */
#define QUERY_BLOCK 64 /* queries in one task of full attention */
#define MAX_HEAD 256   /* the largest head of full attention, whose buffers are on the stack */
#define MAX_NORM 16384 /* likewise, the longest row of a norm on its own */

/* One of PAIRS is two neighbouring bfloat16 numbers, which some CPUs multiply in the time of one float32.
   Buffers hold them in place of floats. */
typedef enum { FLOAT32, BFLOAT16, INT8, PAIRS } Type;
typedef enum { SILU, GELU_TANH } Activation;
/* Which numbers of a head RoPE turns together: i and i + half, or 2i and 2i + 1. */
typedef enum { HALVES, NEIGHBOURS, NEIGHBOURS_BY_FIRST_HALF } Pairing;

static inline size_t size_of(Type type) { return type == INT8 ? 1 : type == BFLOAT16 ? 2 : 4; }

static inline void *element(const void *data, Type type, size_t index) {
    return (char *)data + index * size_of(type);
}

/* On a cache line, so that no vector straddles two. NULL when out of memory. */
static inline float *allocate_floats(size_t count) {
    void *memory;
    return posix_memalign(&memory, 64, count * sizeof(float)) ? NULL : memory;
}

/* A linear layer. */
typedef struct {
    const void *weight;  /* [outputs][inputs] */
    const float *scales; /* [outputs] for INT8, else NULL */
    const void *bias;    /* [outputs], or NULL */
    Type type, bias_type;
    int outputs, inputs;
} Linear;

/* An RMS norm, which multiplies by offset + weight. With no weight, there is no norm. */
typedef struct {
    const void *weight;
    Type type;
    float epsilon, offset;
} Norm;

/* One layer's pool of keys and values, and the sequences of a step in it. */
typedef struct {
    void *keys, *values;    /* [pages][page_size][kv_heads][head_size] */
    const int64_t *slots;   /* [tokens]: page · page_size + place in the page */
    const int32_t *starts;  /* [sequences + 1]: the bounds of each sequence's tokens */
    const int32_t *lengths; /* [sequences], with this step's tokens */
    const int32_t *pages;   /* [sequences][max_pages] */
    Type type;
    int sequences, max_pages, page_size, kv_heads, head_size;
} Paged;

/* A decoder layer: attention and a gated MLP, each between norms and added to its input. */
typedef struct {
    Linear query, key, value, output, gate, up, down;
    Norm before_attention, query_norm, key_norm, after_attention, before_mlp, after_mlp;
    Activation activation;
    float scale;
    Pairing pairing;
} Layer;

/* RoPE's tables for a step. */
typedef struct {
    const void *cos, *sin; /* [tokens][size] */
    Type type;
    int size; /* what lies past this in a head is not turned */
} Rotation;

/* Attention of one token over up to SPAN cached ones. */
typedef struct {
    const float *query;   /* [heads][head_size] */
    const int32_t *pages; /* of the token's sequence */
    int start, stop;
    int first_page;       /* the one that holds `start` */
    float *sums;          /* [heads][head_size]: the values, weighted by exp(score − peak) */
    float *peaks, *masses; /* [heads]: the largest score, and the sum of the weights */
} Span;

/* Queries, keys, values or output: [images][heads][tokens][head_size], with any strides but the last. */
typedef struct {
    void *data;
    size_t image_stride, head_stride, token_stride;
} Heads;

/* Attention of many queries: all of an image's, or if it is causal, those of the last tokens of a sequence. */
typedef struct {
    Heads queries, keys, values, output;
    Type type;
    int images, heads, query_count, head_size, key_count;
    float scale;
    bool is_causal;
} Full;

/* One head of one image. Its keys and values are copied together, into room for key_count · head_size floats each. */
typedef struct {
    const Full *full;
    size_t image, head;
    float *keys, *values;
} Head;

/* The inner loops, for one instruction set. Its file exports them, or NULL where the CPU lacks it. */
typedef struct {
    void (*widen)(const void *in, Type type, float *out, size_t count);
    void (*narrow)(const float *in, void *out, Type type, size_t count);
    void (*normalize)(const Norm *norm, const float *in, float *out, int size);
    /* In place, and then times `factors` unless that is NULL. */
    void (*activate)(Activation activation, float *values, const float *factors, size_t count);
    /* The outputs from `start` up to `stop`, for `count` rows of inputs. */
    void (*multiply)(const Linear *linear, int start, int stop, const float *in, int count, float *out);
    /* `is_cached` says that this core has just read the span's pages. */
    void (*attend_span)(const Paged *paged, int heads, float scale, const Span *span, bool is_cached);
    void (*gather_head)(const Head *head);
    /* For up to QUERY_BLOCK queries from `first` on. */
    void (*attend_block)(const Head *head, int first);
    bool has_pairs;
} Loops;

/* What an operation runs on. */
typedef struct {
    const Loops *loops;
    /* GOMP_parallel of torch's own OpenMP runtime. A second pool would fight torch's for the cores. */
    void (*parallel)(void (*function)(void *), void *argument, unsigned threads, unsigned flags);
    int threads;
} Machine;

/* Split the tasks from 0 up to `count` into runs for the threads, if `work` multiplications repay that. */
void in_parallel(const Machine *machine, void (*run)(const void *job, int start, int stop), const void *job,
                 int count, size_t work);

/* Apply several layers to the same `count` rows, as one product. */
void multiply(const Machine *machine, int linear_count, const Linear *const *linears, const float *in, int count,
              float *const *outs);

/* Causal attention of [tokens][heads][head_size] queries. Returns false when out of memory. */
bool attend_paged(const Machine *machine, const Paged *paged, const float *queries, int heads, float scale,
                  float *out);

#endif
