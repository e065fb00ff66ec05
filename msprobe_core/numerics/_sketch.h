/* The stored rows of row_format.py, from the blocks that the summary's pass has just brought into the cache. */
#pragma once
#include "_source.h"

enum { SEGMENT = 512, ROW_BYTES = 28 };
enum { COS_1, SIN_1, COS_2, SIN_2, SUM, SQUARES, PARTS };
static const uint32_t TURNS[2] = {0x61C88647u, 0x279A7459u};
static double wave_doubles[4][SEGMENT + LANES] __attribute__((aligned(64)));
static float wave_floats[4][SEGMENT + LANES] __attribute__((aligned(64)));
static int has_sixteen_lanes;

static void prepare_sketches(void) {
    has_sixteen_lanes = !strcmp(VECTORS, "AVX-512");
    for (uint32_t c = 0; c < SEGMENT + LANES; c++) {
        for (int w = 0; w < 4; w++) {
            const double angle = (uint32_t)(c * TURNS[w / 2]) * (2 * Py_MATH_PI / 0x1p32);
            wave_floats[w][c] = wave_doubles[w][c] = w % 2 ? sin(angle) : cos(angle);
        }
    }
}

/* Compilers keep sums in registers from the loop to the total only if these are spelled as vectors. */
typedef float Eight __attribute__((vector_size(32), aligned(4), may_alias));
typedef float Sixteen __attribute__((vector_size(64), aligned(4), may_alias));
typedef int32_t EightFlags __attribute__((vector_size(32), aligned(4), may_alias));
#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (EightFlags){__VA_ARGS__})
#endif
/* Each adds the pairs of lanes that lie 4, 2 or 1 apart, and packs the results for `a` and `b` into one vector. */
#define FOLD_4(a, b) (SHUFFLE(a, b, 0, 1, 2, 3, 8, 9, 10, 11) + SHUFFLE(a, b, 4, 5, 6, 7, 12, 13, 14, 15))
#define FOLD_2(a, b) (SHUFFLE(a, b, 0, 1, 8, 9, 4, 5, 12, 13) + SHUFFLE(a, b, 2, 3, 10, 11, 6, 7, 14, 15))
#define FOLD_1(a, b) (SHUFFLE(a, b, 0, 2, 8, 10, 4, 6, 12, 14) + SHUFFLE(a, b, 1, 3, 9, 11, 5, 7, 13, 15))

#define ADD_TO_PARTS(Vector, sums, x, column)                                                        \
    {                                                                                                \
        const Vector given = x;                                                                      \
        for (int w = 0; w < 4; w++) sums[w] += given * *(const Vector *)(wave_floats[w] + (column)); \
        sums[SUM] += given, sums[SQUARES] += given * given;                                          \
    }

/* The parts of up to SEGMENT elements, as if they began a row. Sums in float are several times as fast, and this
   short they keep seven digits. LANES more elements can be read. */
INLINE void sum_in_floats(const float *from, int count, Eight *parts, Prefetcher *ahead) {
    static const int32_t FLAGS[16] = {-1, -1, -1, -1, -1, -1, -1, -1};
    Eight even[PARTS] = {0}, odd[PARTS] = {0};
    int c = 0;
    if (has_sixteen_lanes) { /* the same sums as below; without such registers they would be kept in memory */
        Sixteen both[PARTS] = {0};
        for (; c + 16 <= count; c += 16, prefetch(ahead)) ADD_TO_PARTS(Sixteen, both, *(const Sixteen *)(from + c), c)
#pragma GCC unroll 6
        for (int p = 0; p < PARTS; p++) {
            const union { Sixteen whole; Eight halves[2]; } split = {both[p]};
            even[p] = split.halves[0], odd[p] = split.halves[1];
        }
    } else
        for (; c + 16 <= count; c += 16, prefetch(ahead)) {
            ADD_TO_PARTS(Eight, even, *(const Eight *)(from + c), c)
            ADD_TO_PARTS(Eight, odd, *(const Eight *)(from + c + 8), c + 8)
        }
    for (; c < count; c += 8) {
        const EightFlags inside = *(const EightFlags *)(FLAGS + 8 - Py_MIN(count - c, 8));
        ADD_TO_PARTS(Eight, even, (Eight)(*(const EightFlags *)(from + c) & inside), c)
    }
#pragma GCC unroll 6
    for (int p = 0; p < PARTS; p++) even[p] += odd[p];
    const Eight first = FOLD_4(even[COS_1], even[SUM]), second = FOLD_4(even[SIN_1], even[SQUARES]);
    const Eight third = FOLD_4(even[COS_2], even[COS_2]), fourth = FOLD_4(even[SIN_2], even[SIN_2]);
    const Eight low = FOLD_2(first, second), high = FOLD_2(third, fourth);
    *parts = FOLD_1(low, high);
}

/* The same at any magnitude. Elements that are not finite count as 0. */
#define DEFINE_SUM_IN_DOUBLES(name, type)                                                            \
    PER_PROCESSOR static void name(const type *restrict from, int count, double *restrict parts) {   \
        double cos_1 = 0, sin_1 = 0, cos_2 = 0, sin_2 = 0, sum = 0, squares = 0;                     \
        _Pragma("omp simd reduction(+ : cos_1, sin_1, cos_2, sin_2, sum, squares)")                  \
        for (int c = 0; c < count; c++) {                                                            \
            const double x = (from[c] < INFINITY) & (from[c] > -INFINITY) ? from[c] : 0;             \
            cos_1 += x * wave_doubles[COS_1][c], sin_1 += x * wave_doubles[SIN_1][c];                \
            cos_2 += x * wave_doubles[COS_2][c], sin_2 += x * wave_doubles[SIN_2][c];                \
            sum += x, squares += x * x;                                                              \
        }                                                                                            \
        memcpy(parts, (double[]){cos_1, sin_1, cos_2, sin_2, sum, squares}, PARTS * sizeof(double)); \
    }
DEFINE_SUM_IN_DOUBLES(sum_doubles, double)
DEFINE_SUM_IN_DOUBLES(sum_extreme_floats, float)

/* The row that is being added up, a segment at a time. `phases` are the waves at `column`. */
typedef struct {
    int64_t width, column;
    double parts[PARTS], phases[4];
    char *out;
} Sketch;

/* Add `phases` times `turned` to `sums`: two complex numbers each. */
INLINE void add_turned(double *sums, const double *phases, const double *turned) {
    for (int w = 0; w < 4; w += 2) {
        sums[w] += phases[w] * turned[w] - phases[w + 1] * turned[w + 1];
        sums[w + 1] += phases[w] * turned[w + 1] + phases[w + 1] * turned[w];
    }
}

INLINE void store_row(Sketch *sketch, const double *parts) {
    const double norm = __builtin_sqrt(parts[SQUARES]), inverse = norm ? 1 / norm : 0;
    float shares[SQUARES];
    for (int p = 0; p < SQUARES; p++) shares[p] = (0.0 + parts[p]) * inverse; /* the sum makes -0 into 0 */
    char *out = sketch->out;
    sketch->out += ROW_BYTES, sketch->column = 0;
    memcpy(out, &norm, sizeof norm), memcpy(out + sizeof norm, shares, sizeof shares);
}

/* Take the `parts` of the next `count` elements of the row. */
INLINE void add_segment(Sketch *sketch, const double *parts, int count) {
    if (count == sketch->width) return store_row(sketch, parts);
    if (!sketch->column) {
        for (int p = 0; p < PARTS; p++) sketch->parts[p] = 0;
        for (int w = 0; w < 4; w++) sketch->phases[w] = wave_doubles[w][0];
    }
    add_turned(sketch->parts, sketch->phases, parts);
    sketch->parts[SUM] += parts[SUM], sketch->parts[SQUARES] += parts[SQUARES];
    if ((sketch->column += count) == sketch->width) return store_row(sketch, sketch->parts);
    double step[4], phases[4] = {0};
    for (int w = 0; w < 4; w++) step[w] = wave_doubles[w][count];
    add_turned(phases, sketch->phases, step);
    memcpy(sketch->phases, phases, sizeof phases);
}

INLINE int next_segment(const Sketch *sketch, int64_t column, int size) {
    return (int)Py_MIN(Py_MIN(size, SEGMENT), sketch->width - column);
}

PER_PROCESSOR static void sketch_doubles(Sketch *restrict sketch, const double *from, int size) {
    for (int count; size > 0; from += count, size -= count) {
        double parts[PARTS];
        sum_doubles(from, count = next_segment(sketch, sketch->column, size), parts);
        add_segment(sketch, parts, count);
    }
}

/* Segments are summed a batch at a time. Finishing each at once would make the vector units wait for a square root. */
PER_PROCESSOR static void sketch_floats(Sketch *restrict sketch, const float *from, int size, Prefetcher ahead) {
    enum { BATCH = 32 };
    while (size > 0) {
        Eight sums[BATCH];
        int counts[BATCH], segments = 0;
        for (int64_t column = sketch->column, done = 0; segments < BATCH && done < size; segments++) {
            const int count = counts[segments] = next_segment(sketch, column, size - done);
            sum_in_floats(from + done, count, sums + segments, &ahead);
            done += count, column = column + count == sketch->width ? 0 : column + count;
        }
        for (int s = 0; s < segments; from += counts[s], size -= counts[s], s++) {
            double parts[PARTS];
            for (int p = 0; p < PARTS; p++) parts[p] = sums[s][p];
            const int in_range = parts[SQUARES] > 1e-28 && parts[SQUARES] < INFINITY;
            if (!in_range && (parts[SUM] || parts[COS_1] || parts[SIN_2])) sum_extreme_floats(from, counts[s], parts);
            add_segment(sketch, parts, counts[s]);
        }
    }
}
