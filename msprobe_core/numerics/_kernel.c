/* The summary of summary.py in one pass over host memory. Plain C that compilers vectorise on any processor. */
#include "_cursor.h"

enum { MAX_WIDTH = 256, BLOCK = 4 };
static const uint32_t ROW_SALT = 0x9E3779B9u, COLUMN_SALT = 0x7F4A7C15u;

/* Everything is summed per column, so the result does not depend on the processor's vector width. */
typedef struct {
    double high[MAX_WIDTH], low[MAX_WIDTH], sum[MAX_WIDTH], squares[MAX_WIDTH], signed_sum[4][MAX_WIDTH];
    int64_t nan, posinf, neginf;
} Columns;

INLINE double sign(uint32_t index, uint32_t salt, int which) {
    uint32_t mixed = index + salt;
    mixed = (mixed ^ (mixed >> 16)) * 0x85EBCA6Bu;
    mixed = (mixed ^ (mixed >> 13)) * 0xC2B2AE35u;
    return 1.0 - 2.0 * (double)((mixed >> (28 + which)) & 1);
}

/* Add BLOCK whole rows at once, so that each column's sums are loaded and stored once for all of them. */
#define DEFINE_ADD_BLOCK(name, type)                                                                     \
    INLINE void name(Columns *restrict columns, const type *restrict rows, int width, uint32_t first) { \
        double signs[BLOCK][4];                                                                          \
        for (int r = 0; r < BLOCK; r++)                                                                  \
            for (int k = 0; k < 4; k++) signs[r][k] = sign(first + r, ROW_SALT, k);                      \
        _Pragma("omp simd") for (int c = 0; c < width; c++) {                                            \
            double high = columns->high[c], low = columns->low[c];                                       \
            double sum = columns->sum[c], squares = columns->squares[c];                                 \
            double s0 = columns->signed_sum[0][c], s1 = columns->signed_sum[1][c];                       \
            double s2 = columns->signed_sum[2][c], s3 = columns->signed_sum[3][c];                       \
            _Pragma("GCC unroll 8") for (int r = 0; r < BLOCK; r++) {                                    \
                double x = rows[r * width + c];                                                          \
                high = x > high ? x : high, low = x < low ? x : low;                                     \
                sum += x, squares += x * x;                                                              \
                s0 += signs[r][0] * x, s1 += signs[r][1] * x, s2 += signs[r][2] * x, s3 += signs[r][3] * x; \
            }                                                                                            \
            columns->high[c] = high, columns->low[c] = low;                                              \
            columns->sum[c] = sum, columns->squares[c] = squares;                                        \
            columns->signed_sum[0][c] = s0, columns->signed_sum[1][c] = s1;                              \
            columns->signed_sum[2][c] = s2, columns->signed_sum[3][c] = s3;                              \
        }                                                                                                \
    }
DEFINE_ADD_BLOCK(add_floats, float)
DEFINE_ADD_BLOCK(add_doubles, double)

/* Add one row, which may be short, counting its non-finite elements and leaving them out. */
INLINE void add_row(Columns *restrict columns, const double *restrict row, int width, uint32_t index) {
    const double s0 = sign(index, ROW_SALT, 0), s1 = sign(index, ROW_SALT, 1);
    const double s2 = sign(index, ROW_SALT, 2), s3 = sign(index, ROW_SALT, 3);
    int64_t nan = 0, posinf = 0, neginf = 0;
#pragma omp simd reduction(+ : nan, posinf, neginf)
    for (int c = 0; c < width; c++) {
        const int finite = fabs(row[c]) < INFINITY;
        const double x = finite ? row[c] : 0.0, up = finite ? row[c] : -INFINITY, down = finite ? row[c] : INFINITY;
        nan += row[c] != row[c], posinf += row[c] == INFINITY, neginf += row[c] == -INFINITY;
        columns->high[c] = up > columns->high[c] ? up : columns->high[c];
        columns->low[c] = down < columns->low[c] ? down : columns->low[c];
        columns->sum[c] += x, columns->squares[c] += x * x;
        columns->signed_sum[0][c] += s0 * x, columns->signed_sum[1][c] += s1 * x;
        columns->signed_sum[2][c] += s2 * x, columns->signed_sum[3][c] += s3 * x;
    }
    columns->nan += nan, columns->posinf += posinf, columns->neginf += neginf;
}

/* Unless `careful`, whole blocks are assumed finite; the caller sees from the squares if they were not. */
PER_PROCESSOR static void scan(Cursor cursor, int64_t count, int width, int careful, Columns *columns) {
    double rows[BLOCK * MAX_WIDTH] __attribute__((aligned(64)));
    const int64_t block = BLOCK * width;
    uint32_t row = 0;
    for (int c = 0; c < width; c++) {
        columns->high[c] = -INFINITY, columns->low[c] = INFINITY, columns->sum[c] = columns->squares[c] = 0;
        for (int k = 0; k < 4; k++) columns->signed_sum[k][c] = 0;
    }
    columns->nan = columns->posinf = columns->neginf = 0;
    const int in_place = cursor.kind == FLOAT32 && cursor.dims == 1 && cursor.stride[0] == 1;
    for (; !careful && count >= block; count -= block, row += BLOCK) {
        if (in_place) {
            add_floats(columns, (const float *)cursor.base + cursor.offset, width, row);
            cursor.offset += block, cursor.index[0] += block;
        } else {
            take(&cursor, rows, block);
            add_doubles(columns, rows, width, row);
        }
    }
    for (; count > 0; count -= width, row++) {
        const int length = count < width ? (int)count : width;
        take(&cursor, rows, length);
        add_row(columns, rows, length, row);
    }
}

static double column_signs[MAX_WIDTH][4];

typedef struct { double high, low, sum, squares, projections[4][4]; } Totals;

PER_PROCESSOR static Totals total(const Columns *columns, int width) {
    Totals totals = {.high = -INFINITY, .low = INFINITY};
    for (int c = 0; c < width; c++) {
        totals.high = columns->high[c] > totals.high ? columns->high[c] : totals.high;
        totals.low = columns->low[c] < totals.low ? columns->low[c] : totals.low;
        totals.sum += columns->sum[c], totals.squares += columns->squares[c];
        for (int i = 0; i < 4; i++)
#pragma omp simd
            for (int j = 0; j < 4; j++) totals.projections[i][j] += columns->signed_sum[i][c] * column_signs[c][j];
    }
    return totals;
}

static PyObject *summarise(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    if (given != 5 || !PyType_Check(args[0]) || !PyType_IsSubtype((PyTypeObject *)args[0], &PyTuple_Type))
        return PyErr_Format(PyExc_TypeError, "expected a tuple type, an address, a kind, a shape and strides");
    Cursor cursor;
    cursor.base = PyLong_AsVoidPtr(args[1]), cursor.kind = (int)PyLong_AsLong(args[2]);
    const int64_t count = open_cursor(&cursor, args[3], args[4]);
    if (count < 0) return NULL;
    const int width = count < 256 ? 7 : count < 4096 ? 31 : 251;
    Columns columns __attribute__((aligned(64)));
    /* Giving up the interpreter costs more than a small tensor does. */
    PyThreadState *released = count > 65536 ? PyEval_SaveThread() : NULL;
    scan(cursor, count, width, 0, &columns);
    Totals totals = total(&columns, width);
    if (!isfinite(totals.squares)) {
        scan(cursor, count, width, 1, &columns);
        totals = total(&columns, width);
    }
    if (released) PyEval_RestoreThread(released);

    const int64_t finite = count - columns.nan - columns.posinf - columns.neginf;
    if (!finite) totals.high = totals.low = 0;
    if (!isfinite(totals.squares) || (totals.squares < 1e-280 && (totals.high != 0 || totals.low != 0)))
        Py_RETURN_NONE;
    const double norm = sqrt(totals.squares);
    float fingerprint[16];
    for (int k = 0; k < 16; k++) fingerprint[k] = norm ? (float)(totals.projections[k / 4][k % 4] / norm) : 0.0f;
    PyObject *fields = Py_BuildValue("((ddddLLLy#))", totals.high, totals.low, finite ? totals.sum / finite : 0.0, norm,
                                     (long long)columns.nan, (long long)columns.posinf, (long long)columns.neginf,
                                     (const char *)fingerprint, (Py_ssize_t)sizeof fingerprint);
    if (!fields) return NULL;
    PyObject *summary = PyTuple_Type.tp_new((PyTypeObject *)args[0], fields, NULL);
    Py_DECREF(fields);
    return summary;
}

static PyMethodDef methods[] = {{"summarise", (PyCFunction)(void (*)(void))summarise, METH_FASTCALL, NULL}, {NULL}};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_kernel", NULL, -1, methods};

PyMODINIT_FUNC PyInit__kernel(void) {
    for (int c = 0; c < MAX_WIDTH; c++)
        for (int j = 0; j < 4; j++) column_signs[c][j] = sign(c, COLUMN_SALT, j);
    PyObject *module = PyModule_Create(&definition);
    PyObject *dtypes = Py_BuildValue("(ssssssssss)", "float32", "float64", "float16", "bfloat16", "int64", "int32",
                                     "int16", "int8", "uint8", "bool");
    if (module && PyModule_AddObjectRef(module, "DTYPES", dtypes) < 0) Py_CLEAR(module);
    Py_XDECREF(dtypes);
    return module;
}
