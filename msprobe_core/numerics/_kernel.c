/* The summary of summary.py in one pass over host memory. Plain C that compilers vectorise on any processor. */
#include "_cursor.h"
#include "_sketch.h"

enum { MAX_WIDTH = 256, PATTERNS = 16, BLOCK_ROWS = 8, SLAB_ROWS = 32, SLAB_BYTES = 4 << 20 };
static const uint32_t ROW_SALT = 0x9E3779B9u, COLUMN_SALT = 0x7F4A7C15u;
static const float FILL = -9000;
enum { ALL, REST, FILLS, WHERE }; /* masks.Part */
static double column_signs[4][MAX_WIDTH];

/* The four signs of a row or column, as bits. */
INLINE int pattern(uint32_t index, uint32_t salt) {
    uint32_t mixed = index + salt;
    mixed = (mixed ^ (mixed >> 16)) * 0x85EBCA6Bu;
    return ((mixed ^ (mixed >> 13)) * 0xC2B2AE35u) >> 28;
}

INLINE double sign(int bits, int which) { return 1.0 - 2.0 * ((bits >> which) & 1); }

/* Rows with the same signs are added up, and the signs are applied once at the end: one addition an element instead
   of five. All sums have fixed lanes, so the result depends neither on strides nor on the width of vectors. */
typedef struct {
    double by_pattern[PATTERNS * MAX_WIDTH], squares[LANES], high[LANES], low[LANES];
    int64_t nan, posinf, neginf;
    int width, padded;
} Sums;

/* Add whole rows. LANES more elements can be read after the last; they must be the tensor's, or copies of them.
   Unless `careful`, the elements are assumed finite, and the caller sees from the squares if they were not. */
#define DEFINE_ADD_ROWS(name, type)                                                                                    \
    INLINE void name(Sums *restrict sums, const type *restrict row, int rows, uint32_t first, const int careful) {     \
        const int width = sums->width, padded = sums->padded;                                                          \
        type high[LANES], low[LANES];                                                                                  \
        double squares[LANES];                                                                                         \
        int nan[LANES] = {0}, posinf[LANES] = {0}, neginf[LANES] = {0};                                                \
        for (int k = 0; k < LANES; k++) high[k] = sums->high[k], low[k] = sums->low[k], squares[k] = sums->squares[k]; \
        for (int r = 0; r < rows; r++, row += width) {                                                                 \
            double *restrict added = sums->by_pattern + pattern(first + r, ROW_SALT) * padded;                         \
            int c = 0;                                                                                                 \
            for (; c < padded - LANES; c += LANES) ADD_LANES(type, LANES)                                              \
            ADD_LANES(type, width - c)                                                                                 \
        }                                                                                                              \
        for (int k = 0; k < LANES; k++) sums->high[k] = high[k], sums->low[k] = low[k], sums->squares[k] = squares[k]; \
        for (int k = 0; careful && k < LANES; k++)                                                                     \
            sums->nan += nan[k], sums->posinf += posinf[k], sums->neginf += neginf[k];                                 \
    }
#define ADD_LANES(type, valid)                                                                              \
    {                                                                                                       \
        __builtin_prefetch(row + c + 1024);                                                                 \
        _Pragma("omp simd") for (int k = 0; k < LANES; k++) {                                               \
            const type given = row[c + k];                                                                  \
            const int inside = k < (valid), finite = (careful == 0) | ((given < INFINITY) & (given > -INFINITY)); \
            const type up = finite ? given : -INFINITY, down = finite ? given : INFINITY;                   \
            const double x = inside & finite ? given : 0;                                                   \
            high[k] = up > high[k] ? up : high[k], low[k] = down < low[k] ? down : low[k];                  \
            added[c + k] += x, squares[k] += x * x;                                                         \
            nan[k] += inside & (given != given);                                                            \
            posinf[k] += inside & (given == INFINITY), neginf[k] += inside & (given == -INFINITY);          \
        }                                                                                                   \
    }
DEFINE_ADD_ROWS(add_floats, float)
DEFINE_ADD_ROWS(add_doubles, double)

/* Reading a transposed tensor row by row would fetch each cache line many times. It is turned a slab at a time. */
typedef struct {
    Cursor rows;   /* over the first element of each row; without a slab, over all elements */
    Cursor turned; /* over the slab */
    int64_t length, step, left;
    char *slab;
} Source;

static const int ITEM_SIZE[] = {4, 8, 2, 2, 8, 4, 2, 1, 1, 1};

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

/* Add an element of the last row, which is short. */
INLINE void add_one(Sums *sums, double x, uint32_t row, int column) {
    if (!isfinite(x)) {
        sums->nan += x != x, sums->posinf += x > 0, sums->neginf += x < 0;
        return;
    }
    const int k = column % LANES;
    sums->by_pattern[pattern(row, ROW_SALT) * sums->padded + column] += x, sums->squares[k] += x * x;
    sums->high[k] = x > sums->high[k] ? x : sums->high[k], sums->low[k] = x < sums->low[k] ? x : sums->low[k];
}

/* Add the next `size` elements through a contiguous copy, in which only the `part` is left. */
#define ADD_COPY(type, take, add, add_to_sketch)                                                               \
    {                                                                                                          \
        type copy[BLOCK_ROWS * MAX_WIDTH + LANES] __attribute__((aligned(64)));                                \
        for (int64_t have = 0, more; (more = size - have); have += more) {                                     \
            Cursor *cursor = next_cursor(source, &more);                                                       \
            take(cursor, copy + have, more);                                                                   \
        }                                                                                                      \
        if (part == REST) for (int i = 0; i < size; i++) copy[i] = copy[i] <= FILL ? -INFINITY : copy[i];      \
        if (part == FILLS) for (int i = 0; i < size; i++) copy[i] = copy[i] <= FILL ? copy[i] : -INFINITY;     \
        if (part == WHERE) for (int i = 0; i < size; i++) copy[i] = copy[i] <= FILL ? 1 : 0;                   \
        for (int k = 0; k < LANES; k++) copy[size + k] = copy[0];                                              \
        if (careful) add(sums, copy, whole, row, 1);                                                           \
        else add(sums, copy, whole, row, 0);                                                                   \
        for (int c = 0; c < size - whole * width; c++) add_one(sums, copy[whole * width + c], row + whole, c); \
        if (sketch.out) add_to_sketch(&sketch, copy, size);                                                    \
    }

/* Returns 0 as soon as a scan that is not `careful` has met a non-finite element. Blocks end at the same elements
   whether they are copied or not, so that the sketch does not depend on strides either. */
PER_PROCESSOR static int scan(Source *source, int64_t count, int part, int careful, Sums *sums, Sketch sketch) {
    const int width = sums->width, kind = source->rows.kind, most = BLOCK_ROWS * MAX_WIDTH / width;
    const int in_place = kind == FLOAT32 && part == ALL && !source->slab && source->rows.dims == 1 && source->step == 1;
    memset(sums->by_pattern, 0, PATTERNS * sums->padded * sizeof(double));
    for (int k = 0; k < LANES; k++) sums->high[k] = -INFINITY, sums->low[k] = INFINITY, sums->squares[k] = 0;
    sums->nan = sums->posinf = sums->neginf = 0;
    begin_row(&sketch);
    for (uint32_t row = 0; count > 0;) {
        const int64_t size = Py_MIN(count, most * width);
        const int whole = size / width;
        if (in_place && count >= size + LANES) {
            const float *from = (const float *)source->rows.base + source->rows.offset;
            if (careful) add_floats(sums, from, whole, row, 1);
            else add_floats(sums, from, whole, row, 0);
            if (sketch.out) sketch_floats(&sketch, from, size);
            advance(&source->rows, size);
        } else if (kind == FLOAT64 || kind == INT64 || kind == INT32) ADD_COPY(double, take, add_doubles, sketch_doubles)
        else ADD_COPY(float, take_floats, add_floats, sketch_floats)
        count -= size, row += whole;
        int overflowed = 0;
        for (int k = 0; k < LANES; k++) overflowed |= !(sums->squares[k] < INFINITY);
        if (overflowed && !careful) return 0;
    }
    return 1;
}

typedef struct {
    double high, low, sum, squares, projections[4][4];
    int64_t nan, posinf, neginf;
} Totals;

PER_PROCESSOR static Totals total(const Sums *sums) {
    Totals totals = {-INFINITY, INFINITY, .nan = sums->nan, .posinf = sums->posinf, .neginf = sums->neginf};
    double sum[LANES] = {0}, projections[4][4][LANES] = {0};
    for (int c = 0; c < sums->padded; c += LANES) {
#pragma omp simd
        for (int k = 0; k < LANES; k++) {
            /* Each round settles one sign, and adds up the pairs of patterns that differ only in that one. */
            double x[PATTERNS], by_sign[4] = {0};
#pragma GCC unroll 16
            for (int bits = 0; bits < PATTERNS; bits++) x[bits] = sums->by_pattern[bits * sums->padded + c + k];
#pragma GCC unroll 4
            for (int i = 0; i < 4; i++) {
#pragma GCC unroll 8
                for (int n = 0; n < PATTERNS >> (i + 1); n++)
                    by_sign[i] += x[2 * n] - x[2 * n + 1], x[n] = x[2 * n] + x[2 * n + 1];
            }
            sum[k] += x[0];
#pragma GCC unroll 16
            for (int n = 0; n < 16; n++) projections[n / 4][n % 4][k] += by_sign[n / 4] * column_signs[n % 4][c + k];
        }
    }
    for (int k = 0; k < LANES; k++) {
        totals.high = sums->high[k] > totals.high ? sums->high[k] : totals.high;
        totals.low = sums->low[k] < totals.low ? sums->low[k] : totals.low;
        totals.sum += sum[k], totals.squares += sums->squares[k];
        for (int n = 0; n < 16; n++) totals.projections[n / 4][n % 4] += projections[n / 4][n % 4][k];
    }
    return totals;
}

static Totals measure(const Cursor *cursor, int64_t count, int part, Sketch sketch) {
    Sums sums __attribute__((aligned(64)));
    sums.width = count < 256 ? 7 : count < 4096 ? 31 : 251;
    sums.padded = (sums.width + LANES - 1) / LANES * LANES;
    for (int careful = 0, done = 0; !done; careful++) {
        Source source;
        open_source(&source, cursor, count);
        done = scan(&source, count, part, careful, &sums, sketch);
        free(source.slab);
    }
    return total(&sums);
}

/* From an address, a kind, a shape and strides. Returns the number of elements, or -1 with an exception set. */
static int64_t open_tensor(Cursor *cursor, PyObject *const *args) {
    cursor->base = PyLong_AsVoidPtr(args[0]), cursor->kind = (int)PyLong_AsLong(args[1]);
    const int64_t count = open_cursor(cursor, args[2], args[3]);
    if (count >= 0 && (cursor->kind < FLOAT32 || cursor->kind > BOOL || (count && !cursor->base)))
        PyErr_SetString(PyExc_ValueError, "expected a known kind and an address that is not null");
    return PyErr_Occurred() ? -1 : count;
}

static PyObject *gather(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    if (given != 4) return PyErr_Format(PyExc_TypeError, "expected an address, a kind, a shape and strides");
    Cursor cursor;
    const int64_t count = open_tensor(&cursor, args);
    if (count < 0) return NULL;
    const int size = ITEM_SIZE[cursor.kind], last = cursor.dims - 1;
    const int64_t run = cursor.stride[last] == 1 ? cursor.shape[last] : 1;
    PyObject *values = PyBytes_FromStringAndSize(NULL, count * size);
    for (int64_t done = 0; values && done < count; done += run, advance(&cursor, run))
        memcpy(PyBytes_AS_STRING(values) + done * size, cursor.base + cursor.offset * size, run * size);
    return values;
}

static PyObject *summarise(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    if (given != 7 || !PyType_Check(args[0]) || !PyType_IsSubtype((PyTypeObject *)args[0], &PyTuple_Type))
        return PyErr_Format(PyExc_TypeError, "expected a tuple type, an address, a kind, a shape, strides, a width and a part");
    Cursor cursor;
    Sketch sketch = {.width = PyLong_AsLongLong(args[5])};
    const int part = (int)PyLong_AsLong(args[6]);
    const int64_t count = open_tensor(&cursor, args + 1);
    if (count < 0) return NULL;
    if (sketch.width < 0 || (sketch.width && count % sketch.width))
        return PyErr_Format(PyExc_ValueError, "the width must divide the number of elements");
    PyObject *rows = sketch.width ? PyBytes_FromStringAndSize(NULL, count / sketch.width * ROW_BYTES) : Py_NewRef(Py_None);
    if (!rows) return NULL;
    if (sketch.width) sketch.out = PyBytes_AS_STRING(rows);
    /* Giving up the interpreter costs more than a small tensor does. */
    PyThreadState *released = count > 65536 ? PyEval_SaveThread() : NULL;
    Totals totals = measure(&cursor, count, part, sketch);
    if (released) PyEval_RestoreThread(released);

    const int64_t finite = count - totals.nan - totals.posinf - totals.neginf;
    if (!finite) totals.high = totals.low = 0;
    const int rounded = cursor.kind == INT64 && (totals.high >= 0x1p53 || totals.low <= -0x1p53);
    if (rounded || !isfinite(totals.squares) || (totals.squares < 1e-280 && (totals.high != 0 || totals.low != 0))) {
        Py_DECREF(rows);
        Py_RETURN_NONE;
    }
    const double norm = sqrt(totals.squares);
    unsigned char fingerprint[64];
    for (int k = 0; k < 16; k++) {
        const float share = norm ? (float)(totals.projections[k / 4][k % 4] / norm) : 0.0f;
        uint32_t bits;
        memcpy(&bits, &share, sizeof bits);
        for (int byte = 0; byte < 4; byte++) fingerprint[4 * k + byte] = (unsigned char)(bits >> (24 - 8 * byte));
    }
    PyObject *fields[] = {
        PyFloat_FromDouble(totals.high), PyFloat_FromDouble(totals.low),
        PyFloat_FromDouble(finite ? totals.sum / finite : 0.0), PyFloat_FromDouble(norm),
        PyLong_FromLongLong(totals.nan), PyLong_FromLongLong(totals.posinf), PyLong_FromLongLong(totals.neginf),
        PyBytes_FromStringAndSize((const char *)fingerprint, sizeof fingerprint),
        Py_NewRef(Py_None), rows, Py_NewRef(Py_None),
    };
    const int count_of_fields = Py_ARRAY_LENGTH(fields);
    PyObject *summary = PyErr_Occurred() ? NULL : PyType_GenericAlloc((PyTypeObject *)args[0], count_of_fields);
    for (int k = 0; k < count_of_fields; k++) {
        if (summary) PyTuple_SET_ITEM(summary, k, fields[k]);
        else Py_XDECREF(fields[k]);
    }
    if (summary) PyObject_GC_UnTrack(summary); /* it holds only numbers and bytes, and a step keeps thousands */
    return summary;
}

static PyMethodDef methods[] = {
    {"summarise", (PyCFunction)(void (*)(void))summarise, METH_FASTCALL, NULL},
    {"gather", (PyCFunction)(void (*)(void))gather, METH_FASTCALL, NULL},
    {NULL},
};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_kernel", NULL, -1, methods};

PyMODINIT_FUNC PyInit__kernel(void) {
    for (int c = 0; c < MAX_WIDTH; c++)
        for (int j = 0; j < 4; j++) column_signs[j][c] = sign(pattern(c, COLUMN_SALT), j);
    fill_waves();
    PyObject *module = PyModule_Create(&definition);
    PyObject *dtypes = Py_BuildValue("(ssssssssss)", "float32", "float64", "float16", "bfloat16", "int64", "int32",
                                     "int16", "int8", "uint8", "bool");
    if (module && PyModule_AddObjectRef(module, "DTYPES", dtypes) < 0) Py_CLEAR(module);
    if (module && PyModule_AddStringConstant(module, "VECTORS", VECTORS) < 0) Py_CLEAR(module);
    Py_XDECREF(dtypes);
    return module;
}
