/* The sums of pairwise.py, from one pass over two tensors. */
#include "_cursor.h"
#include <float.h>

enum { BLOCK = 1024 }; /* elements: a block of each tensor stays in the first-level cache */

typedef struct {
    double aa, bb, ab, dd, largest, largest_relative;
    int64_t mismatched, unaligned, within_1, within_5;
} Sums;

/* `real` is the type in which relative errors are taken; all else is in double. */
#define DEFINE_PASS(name, real, own_kind, take_as, magnitude, epsilon)                                            \
    INLINE Sums name##_block(const real *restrict x, const real *restrict y, int count) {                         \
        double aa = 0, bb = 0, ab = 0, dd = 0, largest = 0;                                                       \
        real relative = 0;                                                                                        \
        int within_1 = 0, within_5 = 0;                                                                           \
        _Pragma("omp simd reduction(+ : aa, bb, ab, dd) reduction(max : largest)")                                \
        for (int i = 0; i < count; i++) {                                                                         \
            const double a = x[i], b = y[i], gap = fabs(a - b);                                                   \
            aa += a * a, bb += b * b, ab += a * b, dd += gap * gap;                                               \
            largest = gap > largest ? gap : largest;                                                              \
        }                                                                                                         \
        _Pragma("omp simd reduction(+ : within_1, within_5) reduction(max : relative)")                           \
        for (int i = 0; i < count; i++) {                                                                         \
            const real shift = y[i] == 0 ? epsilon : 0;                                                           \
            const real ratio = magnitude(((x[i] + shift) - (y[i] + shift)) / (y[i] + shift));                     \
            relative = ratio > relative ? ratio : relative;                                                       \
            within_1 += ratio < (real)0.001, within_5 += ratio < (real)0.005;                                     \
        }                                                                                                         \
        return (Sums){aa, bb, ab, dd, largest, relative, 0, 0, within_1, within_5};                               \
    }                                                                                                             \
                                                                                                                  \
    /* The next elements: where they lie if they need no widening or gathering, else in `room`. */                \
    INLINE const real *name##_next(Cursor *cursor, real *room, int count) {                                       \
        if (cursor->kind == own_kind && cursor->dims == 1 && cursor->stride[0] == 1) {                            \
            const real *here = (const real *)cursor->base + cursor->offset;                                       \
            advance(cursor, count);                                                                               \
            return here;                                                                                          \
        }                                                                                                         \
        take_as(cursor, room, count);                                                                             \
        return room;                                                                                              \
    }                                                                                                             \
                                                                                                                  \
    PER_PROCESSOR static Sums name(Cursor *target, Cursor *golden, int64_t size) {                                \
        Sums total = {0};                                                                                         \
        real room[4][BLOCK];                                                                                      \
        for (int64_t done = 0; done < size; done += BLOCK) {                                                      \
            const int count = size - done < BLOCK ? (int)(size - done) : BLOCK;                                   \
            const real *x = name##_next(target, room[0], count), *y = name##_next(golden, room[1], count);        \
            Sums block = name##_block(x, y, count);                                                               \
            if (!isfinite(block.aa + block.bb)) {                                                                 \
                int mismatched = 0, unaligned = 0;                                                                \
                for (int i = 0; i < count; i++) {                                                                 \
                    const real a = x[i], b = y[i];                                                                \
                    const int finite = (magnitude(a) < INFINITY) & (magnitude(b) < INFINITY);                     \
                    const int differs = (!finite) & ((a == a) | (b == b));                                        \
                    mismatched += differs & (a != b), unaligned += differs & (magnitude(a) != magnitude(b));      \
                    room[2][i] = finite ? a : 0, room[3][i] = finite ? b : 0;                                     \
                }                                                                                                 \
                total.mismatched += mismatched, total.unaligned += unaligned;                                     \
                block = name##_block(room[2], room[3], count);                                                    \
            }                                                                                                     \
            total.aa += block.aa, total.bb += block.bb, total.ab += block.ab, total.dd += block.dd;               \
            total.within_1 += block.within_1, total.within_5 += block.within_5;                                   \
            if (block.largest > total.largest) total.largest = block.largest;                                     \
            if (block.largest_relative > total.largest_relative) total.largest_relative = block.largest_relative; \
        }                                                                                                         \
        return total;                                                                                             \
    }
DEFINE_PASS(in_floats, float, FLOAT32, take_floats, fabsf, FLT_EPSILON)
DEFINE_PASS(in_doubles, double, FLOAT64, take, fabs, DBL_EPSILON)

static PyObject *pair_sums(PyObject *module, PyObject *args) {
    Cursor cursors[2];
    PyObject *shape, *strides[2];
    unsigned long long addresses[2];
    int wide;
    if (!PyArg_ParseTuple(args, "Op(KiO)(KiO)", &shape, &wide, &addresses[0], &cursors[0].kind, &strides[0],
                          &addresses[1], &cursors[1].kind, &strides[1]))
        return NULL;
    int64_t size = 0;
    for (int side = 0; side < 2; side++) {
        cursors[side].base = (const char *)(uintptr_t)addresses[side];
        if ((size = open_cursor(&cursors[side], shape, strides[side])) < 0) return NULL;
        if (cursors[side].kind < FLOAT32 || cursors[side].kind > BOOL || (size && !cursors[side].base))
            return PyErr_Format(PyExc_ValueError, "expected a known kind and an address that is not null");
    }
    Sums sums;
    Py_BEGIN_ALLOW_THREADS
    sums = wide ? in_doubles(&cursors[0], &cursors[1], size) : in_floats(&cursors[0], &cursors[1], size);
    Py_END_ALLOW_THREADS
    return Py_BuildValue("ddddLLLLdd", sums.aa, sums.bb, sums.ab, sums.dd, (long long)sums.mismatched,
                         (long long)sums.unaligned, (long long)sums.within_1, (long long)sums.within_5, sums.largest,
                         sums.largest_relative);
}

static PyMethodDef methods[] = {{"pair_sums", pair_sums, METH_VARARGS, NULL}, {NULL}};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_pairwise", NULL, -1, methods};

PyMODINIT_FUNC PyInit__pairwise(void) { return PyModule_Create(&definition); }
