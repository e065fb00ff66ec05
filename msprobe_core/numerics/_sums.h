/* The running sums behind the statistics of summary.py and the fingerprint of fingerprint.py. */
#pragma once
#include "_source.h"

enum { MAX_WIDTH = 256, PATTERNS = 16 };
static const uint32_t ROW_SALT = 0x9E3779B9u, COLUMN_SALT = 0x7F4A7C15u;
static double column_signs[4][MAX_WIDTH] __attribute__((aligned(64)));

/* The four signs of a row or column, as bits. */
INLINE int pattern(uint32_t index, uint32_t salt) {
    uint32_t mixed = index + salt;
    mixed = (mixed ^ (mixed >> 16)) * 0x85EBCA6Bu;
    return ((mixed ^ (mixed >> 13)) * 0xC2B2AE35u) >> 28;
}

static void fill_signs(void) {
    for (int c = 0; c < MAX_WIDTH; c++)
        for (int j = 0; j < 4; j++) column_signs[j][c] = 1.0 - 2.0 * ((pattern(c, COLUMN_SALT) >> j) & 1);
}

/* Which elements a pass can take. Each costs more than the one before, and a pass sees from the squares if it has met
   an element that it cannot take. */
enum { FINITE, MASKED /* also -inf */, ANY };

/* Rows with the same signs are added up, and the signs are applied once at the end: one addition an element instead
   of five. All sums have fixed lanes, so the result depends neither on strides nor on the width of vectors. */
typedef struct {
    double by_pattern[PATTERNS * MAX_WIDTH], squares[LANES];
    struct { double high[LANES], low[LANES]; } doubles; /* a pass uses those of the type that it adds */
    struct { float high[LANES], low[LANES]; } floats;
    int32_t neginf_by_pattern[PATTERNS * MAX_WIDTH];
    int64_t nan, posinf;
    int width, padded, takes;
} Sums;

INLINE void clear_sums(Sums *sums) {
    memset(sums->by_pattern, 0, PATTERNS * sums->padded * sizeof(double));
    if (sums->takes != FINITE) memset(sums->neginf_by_pattern, 0, PATTERNS * sums->padded * sizeof(int32_t));
    for (int k = 0; k < LANES; k++) {
        sums->doubles.high[k] = sums->floats.high[k] = -INFINITY, sums->doubles.low[k] = sums->floats.low[k] = INFINITY;
        sums->squares[k] = 0;
    }
    sums->nan = sums->posinf = 0;
}

/* Add the first `valid` of the LANES elements at column `c`. The others still count for the largest and the least. */
#define ADD_LANES(type, valid)                                                                              \
    {                                                                                                       \
        prefetch(&ahead);                                                                                   \
        _Pragma("omp simd") for (int k = 0; k < LANES; k++) {                                               \
            const type given = row[c + k];                                                                  \
            const int inside = k < (valid), is_neginf = (takes != FINITE) & (given == -INFINITY);           \
            const int is_other = (takes == ANY) & !(given < INFINITY), finite = !(is_neginf | is_other);    \
            const type up = is_other ? -INFINITY : given, down = finite ? given : INFINITY;                 \
            const type counted = inside & finite ? given : 0;                                               \
            const double x = counted;                                                                       \
            high[k] = up > high[k] ? up : high[k], low[k] = down < low[k] ? down : low[k];                  \
            added[c + k] += x, squares[k] += x * x;                                                         \
            if (takes != FINITE) neginf[c + k] += inside & is_neginf;                                       \
            nan[k] += inside & (given != given), posinf[k] += inside & (given == INFINITY);                 \
        }                                                                                                   \
    }

/* Add `size` elements from the start of row `first` on. LANES more can be read after the last; they must be the
   tensor's, or copies of them. Returns how far the prefetcher has got. */
#define DEFINE_ADD(name, type, extremes)                                                                               \
    INLINE Prefetcher name##_taking(const int takes, Sums *restrict sums, const type *restrict row, int size,          \
                                    uint32_t first, Prefetcher ahead) {                                                \
        const int width = sums->width, padded = sums->padded;                                                          \
        type high[LANES], low[LANES];                                                                                  \
        double squares[LANES];                                                                                         \
        int nan[LANES] = {0}, posinf[LANES] = {0};                                                                     \
        _Pragma("omp simd") for (int k = 0; k < LANES; k++)                                                            \
            high[k] = sums->extremes.high[k], low[k] = sums->extremes.low[k], squares[k] = sums->squares[k];           \
        for (; size > 0; size -= width, row += width) {                                                                \
            const int start = pattern(first++, ROW_SALT) * padded, length = Py_MIN(size, width);                       \
            double *restrict added = sums->by_pattern + start;                                                         \
            int32_t *restrict neginf = sums->neginf_by_pattern + start;                                                \
            int c = 0;                                                                                                 \
            for (; c < length - LANES; c += LANES) ADD_LANES(type, LANES)                                              \
            ADD_LANES(type, length - c)                                                                                \
        }                                                                                                              \
        _Pragma("omp simd") for (int k = 0; k < LANES; k++)                                                            \
            sums->extremes.high[k] = high[k], sums->extremes.low[k] = low[k], sums->squares[k] = squares[k];           \
        for (int k = 0; takes == ANY && k < LANES; k++) sums->nan += nan[k], sums->posinf += posinf[k];                \
        return ahead;                                                                                                  \
    }                                                                                                                  \
    PER_PROCESSOR static Prefetcher name(Sums *sums, const type *from, int size, uint32_t first, Prefetcher ahead) {   \
        if (sums->takes == FINITE) return name##_taking(FINITE, sums, from, size, first, ahead);                       \
        if (sums->takes == MASKED) return name##_taking(MASKED, sums, from, size, first, ahead);                       \
        return name##_taking(ANY, sums, from, size, first, ahead);                                                     \
    }
DEFINE_ADD(add_floats, float, floats)
DEFINE_ADD(add_doubles, double, doubles)

INLINE int is_spoilt(const Sums *sums) {
    double squares = 0;
#pragma omp simd reduction(+ : squares)
    for (int k = 0; k < LANES; k++) squares += sums->squares[k];
    return sums->takes != ANY && !isfinite(squares);
}

typedef struct {
    double sum, signed_sums[16];
} Projections;

PER_PROCESSOR static Projections project(const double *by_pattern, int padded) {
    double sum[LANES] = {0}, signed_sums[16][LANES] = {0};
    for (int c = 0; c < padded; c += LANES) {
#pragma omp simd
        for (int k = 0; k < LANES; k++) {
            /* Each round settles one sign, and adds up the pairs of patterns that differ only in that one. */
            double x[PATTERNS], by_sign[4] = {0};
#pragma GCC unroll 16
            for (int bits = 0; bits < PATTERNS; bits++) x[bits] = by_pattern[bits * padded + c + k];
#pragma GCC unroll 4
            for (int i = 0; i < 4; i++) {
#pragma GCC unroll 8
                for (int n = 0; n < PATTERNS >> (i + 1); n++)
                    by_sign[i] += x[2 * n] - x[2 * n + 1], x[n] = x[2 * n] + x[2 * n + 1];
            }
            sum[k] += x[0];
#pragma GCC unroll 16
            for (int n = 0; n < 16; n++) signed_sums[n][k] += by_sign[n / 4] * column_signs[n % 4][c + k];
        }
    }
    Projections total = {0};
    for (int k = 0; k < LANES; k++) {
        total.sum += sum[k];
        for (int n = 0; n < 16; n++) total.signed_sums[n] += signed_sums[n][k];
    }
    return total;
}

typedef struct {
    double high, low, squares, norm;
    int64_t finite, nan, posinf, neginf;
    Projections values, where; /* of the finite elements, and of a 1 for each -inf */
} Totals;

/* This uses up the sums. */
static Totals total(Sums *sums, int64_t count) {
    Totals totals = {-INFINITY, INFINITY, .nan = sums->nan, .posinf = sums->posinf};
    for (int k = 0; k < LANES; k++) {
        totals.high = Py_MAX(Py_MAX(sums->doubles.high[k], sums->floats.high[k]), totals.high);
        totals.low = Py_MIN(totals.low, Py_MIN(sums->doubles.low[k], sums->floats.low[k]));
        totals.squares += sums->squares[k];
    }
    totals.norm = sqrt(totals.squares);
    totals.values = project(sums->by_pattern, sums->padded);
    if (sums->takes != FINITE) {
        for (int cell = 0; cell < PATTERNS * sums->padded; cell++) sums->by_pattern[cell] = sums->neginf_by_pattern[cell];
        totals.where = project(sums->by_pattern, sums->padded);
        totals.neginf = (int64_t)totals.where.sum;
    }
    totals.finite = count - totals.nan - totals.posinf - totals.neginf;
    if (!totals.finite) totals.high = totals.low = 0;
    return totals;
}
