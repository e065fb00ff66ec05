/* Bring the elements of a tensor to the summary's pass as fast as memory can give them. */
#pragma once
#include "_cursor.h"

enum { SLAB_ROWS = 32, SLAB_BYTES = 4 << 20 };
enum { LEAD_BYTES = 8 << 10 }; /* a whole block, or the first of two loops over it would catch up with the prefetcher */
static const int ITEM_SIZE[] = {4, 8, 2, 2, 8, 4, 2, 1, 1, 1};

/* Runs ahead of the loops that add, and asks for memory at their pace, so that fetching and adding overlap. */
typedef struct {
    const char *at;
    intptr_t pace; /* bytes for each LANES elements */
} Prefetcher;

INLINE void prefetch(Prefetcher *ahead) { __builtin_prefetch(ahead->at), ahead->at += ahead->pace; }

/* Reading a transposed tensor row by row would fetch each cache line many times. It is turned a slab at a time. */
typedef struct {
    Cursor rows;   /* over the first element of each row; without a slab, over all elements */
    Cursor turned; /* over the slab */
    int64_t length, step, left;
    char *slab;
} Source;

static void open_source(Source *source, const Cursor *cursor, int64_t count) {
    const int last = cursor->dims - 1, size = ITEM_SIZE[cursor->kind];
    source->rows = *cursor, source->slab = NULL, source->left = 0;
    source->length = cursor->shape[last], source->step = cursor->stride[last];
    const int64_t bytes = SLAB_ROWS * (source->length + LANES) * size;
    if (!last || cursor->stride[last - 1] != 1 || source->step <= 1 || count < 8192 || size % 2 || size > 4) return;
    if (bytes <= SLAB_BYTES && (source->slab = malloc(bytes))) source->rows.dims--;
}

#define TURN(type)                                                                                                    \
    {                                                                                                                 \
        const type *restrict from = (const type *)rows->base + rows->offset;                                          \
        type *restrict to = (type *)source->slab;                                                                     \
        for (int64_t start = 0; start < length; start += LANES) {                                                     \
            const int64_t end = start + LANES < length ? start + LANES : length;                                      \
            type tile[LANES][SLAB_ROWS];                                                                              \
            for (int64_t c = start; c < end; c++) {                                                                   \
                __builtin_prefetch(from + (c + LANES) * step), __builtin_prefetch(from + (c + LANES) * step + LANES); \
                if (count == SLAB_ROWS) memcpy(tile[c - start], from + c * step, sizeof tile[0]);                     \
                else memcpy(tile[c - start], from + c * step, count * sizeof(type));                                  \
            }                                                                                                         \
            for (int r = 0; r < SLAB_ROWS; r++)                                                                       \
                for (int k = 0; k < LANES; k++) to[r * (length + LANES) + start + k] = tile[k][r];                    \
        }                                                                                                             \
    }

PER_PROCESSOR static void turn_slab(Source *source) {
    Cursor *rows = &source->rows, *turned = &source->turned;
    const int64_t length = source->length, step = source->step;
    const int64_t in_run = rows->shape[rows->dims - 1] - rows->index[rows->dims - 1];
    const int64_t count = in_run < SLAB_ROWS ? in_run : SLAB_ROWS;
    if (ITEM_SIZE[rows->kind] == 4) TURN(uint32_t)
    else TURN(uint16_t)
    advance(rows, count);
    turned->base = source->slab, turned->kind = rows->kind, turned->dims = 2;
    turned->offset = turned->index[0] = turned->index[1] = 0;
    turned->shape[0] = count, turned->shape[1] = length, turned->stride[0] = length + LANES, turned->stride[1] = 1;
    source->left = count * length;
}

/* The cursor to take the next elements from. `count` is lowered to what it holds. */
INLINE Cursor *next_cursor(Source *source, int64_t *count) {
    if (!source->slab) return &source->rows;
    if (!source->left) turn_slab(source);
    if (*count > source->left) *count = source->left;
    source->left -= *count;
    return &source->turned;
}

INLINE int is_contiguous(const Source *source) { return !source->slab && source->rows.dims == 1 && source->step == 1; }

/* For the next block, which each of `loops` will run through. Only contiguous memory is fetched this way. */
INLINE Prefetcher prefetcher(const Source *source, int loops) {
    const Cursor *rows = &source->rows;
    const int size = ITEM_SIZE[rows->kind];
    if (!is_contiguous(source)) return (Prefetcher){rows->base, 0};
    return (Prefetcher){rows->base + rows->offset * size + LEAD_BYTES, LANES * size / loops};
}
