/* The loops of a decoder's attention: one token's queries over a span of its pages. */

#define MAX_GROUP 8 /* query heads that are scored at once against the keys that they share */

/* Turn `count` scores into weights, in place. The buffer has room for a whole last vector. */
INLINE void weigh(float *scores, int count, float scale, float *peak, float *mass) {
    for (int t = count; t % LANES; t++) scores[t] = scores[0];
    Vector peaks = splat(-INFINITY), masses = {0};
    for (int t = 0; t < count; t += LANES) peaks = larger(peaks, load(scores, FLOAT32, t) * scale);
    *peak = peaks[0];
    for (int lane = 1; lane < LANES; lane++) *peak = peaks[lane] > *peak ? peaks[lane] : *peak;

    for (int t = 0; t < count; t += LANES) store(scores + t, exponential(load(scores, FLOAT32, t) * scale - *peak));
    for (int t = count; t % LANES; t++) scores[t] = 0;
    for (int t = 0; t < count; t += LANES) masses += load(scores, FLOAT32, t);
    *mass = sum_lanes(masses);
}

/* Rows of values, which start at `offsets`, and a weight for each from each of several heads. */
typedef struct {
    const void *rows;
    const size_t *offsets;
    float (*weights)[SPAN];
    int count, size;
} Blend;

/* From column k on, `width` vectors of each head's weighted sum. */
INLINE void blend_vectors(Blend blend, Type type, int heads, int k, int width, float *out) {
    Vector sums[DOT_INPUTS][4] = {0};
    for (int t = 0; t < blend.count; t++) {
        Vector weights[DOT_INPUTS];
        for (int h = 0; h < heads; h++) weights[h] = repeat(&blend.weights[h][t]);
        for (int v = 0; v < width; v++) {
            Vector values = load(blend.rows, type, blend.offsets[t] + k + v * LANES);
            for (int h = 0; h < heads; h++) sums[h][v] += weights[h] * values;
        }
    }
    UNROLLED for (int h = 0; h < heads; h++)
        UNROLLED for (int v = 0; v < width; v++) store(out + h * blend.size + k + v * LANES, sums[h][v]);
}

INLINE void blend_tile(Blend blend, Type type, int heads, float *out) {
    int k = 0;
    for (; k + 4 * LANES <= blend.size; k += 4 * LANES) blend_vectors(blend, type, heads, k, 4, out);
    for (; k + LANES <= blend.size; k += LANES) blend_vectors(blend, type, heads, k, 1, out);
    for (; k < blend.size; k++)
        for (int h = 0; h < heads; h++) {
            float sum = 0;
            for (int t = 0; t < blend.count; t++)
                sum += blend.weights[h][t] * load_one(blend.rows, type, blend.offsets[t] + k);
            out[h * blend.size + k] = sum;
        }
}

/* The heads that share these values read them together. */
INLINE void blend_heads(Blend blend, Type type, int heads, float *out) {
    for (int tile; heads; heads -= tile, blend.weights += tile, out += tile * blend.size) {
        tile = MIN(heads, DOT_INPUTS);
        if (tile == 1) blend_tile(blend, type, 1, out);
        if (tile == 2) blend_tile(blend, type, 2, out);
        if (tile == 3) blend_tile(blend, type, 3, out);
        if (tile == 4 && DOT_INPUTS == 4) blend_tile(blend, type, DOT_INPUTS, out);
    }
}

INLINE void prefetch_row(const void *row, size_t bytes) {
    for (size_t line = 0; line < bytes; line += 64) __builtin_prefetch((const char *)row + line, 0, 2);
}

TARGET static void attend_span(const Paged *paged, int heads, float scale, const Span *span, bool is_cached) {
    const Type type = paged->type;
    const int size = paged->head_size, page_size = paged->page_size, count = span->stop - span->start;
    const int sharing = heads / paged->kv_heads;
    const size_t stride = (size_t)paged->kv_heads * size;
    size_t offsets[SPAN]; /* of each token in the pool */
    for (int t = 0, page = span->start / page_size, place = span->start % page_size; t < count; page++, place = 0)
        for (; place < page_size && t < count; place++)
            offsets[t++] = ((size_t)span->pages[page] * page_size + place) * stride;
    for (int t = 0; t < count && !is_cached; t++) {
        prefetch_row(element(paged->keys, type, offsets[t]), stride * size_of(type));
        prefetch_row(element(paged->values, type, offsets[t]), stride * size_of(type));
    }

    for (int first = 0, group; first < heads; first += group) {
        group = MIN(MAX_GROUP, sharing - first % sharing);
        size_t kv_offset = (size_t)(first / sharing) * size;
        float scores[MAX_GROUP][SPAN];
        for (int t = 0, run; t < count; t += run) { /* a page at a time */
            run = MIN(count - t, page_size - (span->start + t) % page_size);
            Rows keys = {element(paged->keys, type, offsets[t] + kv_offset), stride, run, size};
            dot_rows(keys, type, span->query + first * size, group, &scores[0][t], SPAN);
        }
        for (int head = first; head < first + group; head++)
            weigh(scores[head - first], count, scale, span->peaks + head, span->masses + head);
        Blend blend = {element(paged->values, type, kv_offset), offsets, scores, count, size};
        if (type == FLOAT32) blend_heads(blend, FLOAT32, group, span->sums + first * size);
        if (type == BFLOAT16) blend_heads(blend, BFLOAT16, group, span->sums + first * size);
    }
}
