/* The stored rows of row_format.py, from the blocks that the summary's pass has just brought into the cache. */
#pragma once
#include "_cursor.h"

enum { SEGMENT = 512, ROW_BYTES = 28 };
enum { COS_1, SIN_1, COS_2, SIN_2, SUM, SQUARES, PARTS };
static const uint32_t TURNS[2] = {0x61C88647u, 0x279A7459u};
static double wave_doubles[4][SEGMENT + LANES] __attribute__((aligned(64)));
static float wave_floats[4][SEGMENT + LANES] __attribute__((aligned(64)));

static void fill_waves(void) {
    for (uint32_t c = 0; c < SEGMENT + LANES; c++) {
        for (int w = 0; w < 4; w++) {
            const double angle = (uint32_t)(c * TURNS[w / 2]) * (2 * Py_MATH_PI / 0x1p32);
            wave_floats[w][c] = wave_doubles[w][c] = w % 2 ? sin(angle) : cos(angle);
        }
    }
}

/* The row that is being added up, a segment at a time. `phases` are the waves at `column`. */
typedef struct {
    int64_t width, column;
    double parts[PARTS], phases[4];
    char *out;
} Sketch;

INLINE void begin_row(Sketch *sketch) {
    sketch->column = 0;
    for (int p = 0; p < PARTS; p++) sketch->parts[p] = 0;
    for (int w = 0; w < 4; w++) sketch->phases[w] = wave_doubles[w][0];
}

INLINE void end_row(Sketch *sketch) {
    const double norm = sqrt(sketch->parts[SQUARES]), inverse = norm ? 1 / norm : 0;
    float shares[SQUARES];
    for (int p = 0; p < SQUARES; p++) shares[p] = sketch->parts[p] * inverse;
    memcpy(sketch->out, &norm, sizeof norm), memcpy(sketch->out + sizeof norm, shares, sizeof shares);
    sketch->out += ROW_BYTES;
    begin_row(sketch);
}

/* The parts of up to SEGMENT elements, as if they began a row. Those that are not finite count as 0. */
#define DEFINE_SEGMENT(name, type)                                                         \
    INLINE void name(const type *restrict from, int count, double *restrict parts) {       \
        double cos_1 = 0, sin_1 = 0, cos_2 = 0, sin_2 = 0, sum = 0, squares = 0;           \
        _Pragma("omp simd reduction(+ : cos_1, sin_1, cos_2, sin_2, sum, squares)")        \
        for (int c = 0; c < count; c++) {                                                  \
            const double x = (from[c] < INFINITY) & (from[c] > -INFINITY) ? from[c] : 0;   \
            cos_1 += x * wave_doubles[COS_1][c], sin_1 += x * wave_doubles[SIN_1][c];      \
            cos_2 += x * wave_doubles[COS_2][c], sin_2 += x * wave_doubles[SIN_2][c];      \
            sum += x, squares += x * x;                                                    \
        }                                                                                  \
        memcpy(parts, (double[]){cos_1, sin_1, cos_2, sin_2, sum, squares}, PARTS * sizeof(double)); \
    }
DEFINE_SEGMENT(segment_of_doubles, double)
DEFINE_SEGMENT(segment_of_extreme_floats, float)

/* Compilers keep sums in registers from the loop to the total only if these are spelled as vectors. */
typedef float Eight __attribute__((vector_size(32), aligned(4), may_alias));
typedef float Four __attribute__((vector_size(16)));
typedef int32_t EightFlags __attribute__((vector_size(32), aligned(4), may_alias));

INLINE void add_eight(Eight *sums, const Eight *x, int column) {
    for (int w = 0; w < 4; w++) sums[w] += *x * *(const Eight *)(wave_floats[w] + column);
    sums[SUM] += *x, sums[SQUARES] += *x * *x;
}

/* Sums in float are several times as fast, and this short they keep seven digits. LANES more elements can be read. */
INLINE void segment_of_floats(const float *from, int count, double *parts) {
    static const int32_t FLAGS[16] = {-1, -1, -1, -1, -1, -1, -1, -1};
    Eight even[PARTS] = {0}, odd[PARTS] = {0};
    int c = 0;
    for (; c + 16 <= count; c += 16)
        add_eight(even, (const Eight *)(from + c), c), add_eight(odd, (const Eight *)(from + c + 8), c + 8);
    for (; c < count; c += 8) {
        const EightFlags inside = *(const EightFlags *)(FLAGS + 8 - Py_MIN(count - c, 8));
        const Eight last = (Eight)(*(const EightFlags *)(from + c) & inside);
        add_eight(even, &last, c);
    }
#pragma GCC unroll 6
    for (int p = 0; p < PARTS; p++) {
        const Eight both = even[p] + odd[p];
        const Four half = (Four){both[0], both[1], both[2], both[3]} + (Four){both[4], both[5], both[6], both[7]};
        parts[p] = (half[0] + half[2]) + (half[1] + half[3]);
    }
    const int in_range = parts[SQUARES] > 1e-28 && parts[SQUARES] < INFINITY;
    if (!in_range && (parts[SUM] || parts[COS_1] || parts[SIN_2])) segment_of_extreme_floats(from, count, parts);
}

/* Add `phases` times `turned` to `sums`: two complex numbers each. */
INLINE void add_turned(double *sums, const double *phases, const double *turned) {
    for (int w = 0; w < 4; w += 2) {
        sums[w] += phases[w] * turned[w] - phases[w + 1] * turned[w + 1];
        sums[w + 1] += phases[w] * turned[w + 1] + phases[w + 1] * turned[w];
    }
}

#define DEFINE_SKETCH(name, type, segment)                                                     \
    PER_PROCESSOR static void name(Sketch *restrict sketch, const type *from, int64_t size) {  \
        for (int64_t count; size > 0; from += count, size -= count) {                          \
            count = Py_MIN(Py_MIN(size, SEGMENT), sketch->width - sketch->column);             \
            double parts[PARTS], step[4], phases[4] = {0};                                     \
            segment(from, count, parts);                                                       \
            add_turned(sketch->parts, sketch->phases, parts);                                  \
            sketch->parts[SUM] += parts[SUM], sketch->parts[SQUARES] += parts[SQUARES];        \
            if ((sketch->column += count) == sketch->width) {                                  \
                end_row(sketch);                                                               \
                continue;                                                                      \
            }                                                                                  \
            for (int w = 0; w < 4; w++) step[w] = wave_doubles[w][count];                      \
            add_turned(phases, sketch->phases, step);                                          \
            memcpy(sketch->phases, phases, sizeof phases);                                     \
        }                                                                                      \
    }
DEFINE_SKETCH(sketch_floats, float, segment_of_floats)
DEFINE_SKETCH(sketch_doubles, double, segment_of_doubles)
