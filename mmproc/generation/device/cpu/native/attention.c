/* Attention, split into tasks: over pages in place for decoding, and in blocks for a tower or a prompt. */
#include "cpu.h"

#include <math.h>

typedef struct {
    const Loops *loops;
    const Paged *paged;
    const Span **spans;
    int heads;
    float scale;
} Spans;

static void run_spans(const void *job, int start, int stop) {
    const Spans *each = job;
    for (int index = start; index < stop; index++) {
        bool is_cached = index > start && each->spans[index]->first_page == each->spans[index - 1]->first_page;
        each->loops->attend_span(each->paged, each->heads, each->scale, each->spans[index], is_cached);
    }
}

/* The tokens of a draft read the same pages, as do sequences with one prefix. They take their turns together. */
static int by_first_page(const void *a, const void *b) {
    return (*(const Span *const *)a)->first_page - (*(const Span *const *)b)->first_page;
}

/* One token's attention, from that over each of its spans. */
static void join_spans(const Span *spans, int count, int heads, int size, float *out) {
    for (int head = 0; head < heads; head++, out += size) {
        float peak = -INFINITY, mass = 0;
        for (int index = 0; index < count; index++) peak = fmaxf(peak, spans[index].peaks[head]);
        for (int k = 0; k < size; k++) out[k] = 0;
        for (const Span *span = spans; span < spans + count; span++) {
            float weight = expf(span->peaks[head] - peak);
            mass += weight * span->masses[head];
            for (int k = 0; k < size; k++) out[k] += weight * span->sums[head * size + k];
        }
        for (int k = 0; k < size; k++) out[k] *= 1 / mass;
    }
}

/* How many cached tokens one of the step's tokens sees, itself included. */
static int visible(const Paged *paged, int sequence, int token) {
    return paged->lengths[sequence] - (paged->starts[sequence + 1] - 1 - token);
}

bool attend_paged(const Machine *machine, const Paged *paged, const float *queries, int heads, float scale,
                  float *out) {
    const size_t width = (size_t)heads * paged->head_size, span_floats = width + 2 * heads;
    size_t most = 0;
    for (int sequence = 0; sequence < paged->sequences; sequence++)
        most += (size_t)(paged->starts[sequence + 1] - paged->starts[sequence]) *
                DIVIDE_UP(paged->lengths[sequence], SPAN);
    Span *spans = malloc(most * sizeof(Span));
    const Span **order = malloc(most * sizeof(Span *));
    float *results = allocate_floats(most * span_floats);
    if (!spans || !order || !results) {
        free(spans);
        free(order);
        free(results);
        return false;
    }

    int count = 0;
    for (int sequence = 0; sequence < paged->sequences; sequence++) {
        const int32_t *pages = paged->pages + (size_t)sequence * paged->max_pages;
        for (int token = paged->starts[sequence]; token < paged->starts[sequence + 1]; token++)
            for (int start = 0, length = visible(paged, sequence, token); start < length; start += SPAN) {
                float *sums = results + count * span_floats;
                int stop = MIN(start + SPAN, length);
                order[count] = spans + count;
                spans[count++] = (Span){queries + token * width, pages, start, stop, pages[start / paged->page_size],
                                        sums, sums + width, sums + width + heads};
            }
    }
    qsort(order, count, sizeof *order, by_first_page);
    in_parallel(machine, run_spans, &(Spans){machine->loops, paged, order, heads, scale}, count,
                count * SPAN * width);

    for (int first = 0, next; first < count; first = next, out += width) {
        for (next = first + 1; next < count && spans[next].start > 0;) next++;
        join_spans(spans + first, next - first, heads, paged->head_size, out);
    }
    free(spans);
    free(order);
    free(results);
    return true;
}

EXPORT bool mmproc_paged_attention(const Machine *machine, const Paged *paged, const float *queries, float *out,
                                   int heads, float scale) {
    return attend_paged(machine, paged, queries, heads, scale, out);
}

typedef struct {
    const Loops *loops;
    const Full *full;
    size_t image;
    float *room; /* for each head's keys, and then its values */
    size_t head_floats;
} Image;

static Head head_of(const Image *image, size_t head) {
    float *keys = image->room + 2 * head * image->head_floats;
    return (Head){image->full, image->image, head, keys, keys + image->head_floats};
}

static void run_gathers(const void *job, int start, int stop) {
    const Image *image = job;
    for (int index = start; index < stop; index++) {
        Head head = head_of(image, index);
        image->loops->gather_head(&head);
    }
}

static void run_blocks(const void *job, int start, int stop) {
    const Image *image = job;
    const int per_head = DIVIDE_UP(image->full->query_count, QUERY_BLOCK);
    for (int index = start; index < stop; index++) {
        Head head = head_of(image, index / per_head);
        image->loops->attend_block(&head, index % per_head * QUERY_BLOCK);
    }
}

/* An image at a time, so that the copy of its keys and values stays in the cache. */
EXPORT bool mmproc_full_attention(const Machine *machine, const Full *full) {
    const size_t head_floats = (size_t)full->key_count * full->head_size, floats = head_floats * full->heads;
    Image image = {machine->loops, full, 0, allocate_floats(2 * floats), head_floats};
    if (!image.room) return false;
    const int blocks = full->heads * DIVIDE_UP(full->query_count, QUERY_BLOCK);
    for (; image.image < (size_t)full->images; image.image++) {
        in_parallel(machine, run_gathers, &image, full->heads, floats);
        in_parallel(machine, run_blocks, &image, blocks, floats * full->query_count);
    }
    free(image.room);
    return true;
}
