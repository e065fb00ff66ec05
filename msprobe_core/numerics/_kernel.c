/* The summary of summary.py in one pass over host memory. Plain C that compilers vectorise on any processor. */
#include "_sketch.h"
#include "_source.h"
#include "_sums.h"

enum { BLOCK = 8 * MAX_WIDTH, CHECKED_BLOCKS = 16, FINGERPRINT_BYTES = 64 };
enum { ALL, REST, FILLS }; /* masks.Part */
static const float FILL = -9000, GAP = 10;

/* Make a contiguous copy of the next `size` elements, in which only the `part` is left. */
#define DEFINE_COPY_BLOCK(name, type, take)                                                               \
    PER_PROCESSOR static const type *name(Source *source, int size, int part, type *restrict copy) {      \
        for (int64_t have = 0, more; (more = size - have); have += more) {                                \
            Cursor *cursor = next_cursor(source, &more);                                                  \
            take(cursor, copy + have, more);                                                              \
        }                                                                                                 \
        if (part == REST) for (int i = 0; i < size; i++) copy[i] = copy[i] <= FILL ? -INFINITY : copy[i]; \
        if (part == FILLS) for (int i = 0; i < size; i++) copy[i] = copy[i] <= FILL ? copy[i] : -INFINITY; \
        for (int k = 0; k < LANES; k++) copy[size + k] = copy[0];                                         \
        return copy;                                                                                      \
    }
DEFINE_COPY_BLOCK(copy_floats, float, take_floats)
DEFINE_COPY_BLOCK(copy_doubles, double, take)

/* Returns 0 once it has met an element that `sums` cannot take. Blocks end at the same elements whether they are
   copied or not, so that the sketch does not depend on strides either. */
static int scan(Source *source, int64_t count, int part, Sums *sums, Sketch sketch) {
    const int kind = source->rows.kind, rows = BLOCK / sums->width;
    const int in_place = kind == FLOAT32 && part == ALL && is_contiguous(source);
    union {
        float floats[BLOCK + LANES];
        double doubles[BLOCK + LANES];
    } copy __attribute__((aligned(64)));
    clear_sums(sums);
    for (uint32_t row = 0; count > 0; row += rows) {
        const int size = (int)Py_MIN(count, rows * sums->width);
        Prefetcher ahead = prefetcher(source, sketch.out ? 2 : 1);
        if (kind == FLOAT64 || kind == INT64 || kind == INT32) {
            const double *from = copy_doubles(source, size, part, copy.doubles);
            add_doubles(sums, from, size, row, ahead);
            if (sketch.out) sketch_doubles(&sketch, from, size);
        } else {
            const float *from = (const float *)source->rows.base + source->rows.offset;
            if (in_place && count >= size + LANES) advance(&source->rows, size);
            else from = copy_floats(source, size, part, copy.floats);
            ahead = add_floats(sums, from, size, row, ahead);
            if (sketch.out) sketch_floats(&sketch, from, size, ahead);
        }
        count -= size;
        if (row % (CHECKED_BLOCKS * rows) == 0 && is_spoilt(sums)) return 0;
    }
    return !is_spoilt(sums);
}

static Totals measure(const Cursor *cursor, int64_t count, int part, Sketch sketch) {
    Sums sums __attribute__((aligned(64)));
    sums.width = count < 256 ? 7 : count < 4096 ? 31 : 251;
    sums.padded = (sums.width + LANES - 1) / LANES * LANES;
    for (sums.takes = part == ALL ? FINITE : MASKED;; sums.takes++) {
        Source source;
        open_source(&source, cursor, count);
        const int done = scan(&source, count, part, &sums, sketch);
        free(source.slab);
        if (done) return total(&sums, count);
    }
}

static PyObject *gather(Cursor *cursor, int64_t count) {
    const int size = ITEM_SIZE[cursor->kind], last = cursor->dims - 1;
    const int64_t run = cursor->stride[last] == 1 ? cursor->shape[last] : 1;
    PyObject *values = PyBytes_FromStringAndSize(NULL, count * size);
    for (int64_t done = 0; values && done < count; done += run, advance(cursor, run))
        memcpy(PyBytes_AS_STRING(values) + done * size, cursor->base + cursor->offset * size, run * size);
    return values;
}

static PyObject *pack_fingerprint(const Projections *projections, double norm) {
    unsigned char packed[FINGERPRINT_BYTES];
    for (int k = 0; k < 16; k++) {
        const float share = norm ? (float)(projections->signed_sums[k] / norm) : 0.0f;
        uint32_t bits;
        memcpy(&bits, &share, sizeof bits);
        for (int byte = 0; byte < 4; byte++) packed[4 * k + byte] = (unsigned char)(bits >> (24 - 8 * byte));
    }
    return PyBytes_FromStringAndSize((const char *)packed, sizeof packed);
}

/* A named tuple that takes over the references to `fields`, any of which may be NULL after an error. */
static PyObject *named_tuple(PyObject *type, PyObject **fields, int count) {
    PyObject *made = PyErr_Occurred() ? NULL : PyType_GenericAlloc((PyTypeObject *)type, count);
    for (int k = 0; k < count; k++) {
        if (made) PyTuple_SET_ITEM(made, k, fields[k]);
        else Py_XDECREF(fields[k]);
    }
    if (made) PyObject_GC_UnTrack(made); /* it holds only numbers and bytes, and a step keeps thousands */
    return made;
}

static int is_tuple_type(PyObject *type) {
    return PyType_Check(type) && PyType_IsSubtype((PyTypeObject *)type, &PyTuple_Type);
}

/* Whether the sums have lost what NumPy, which scales the elements first, would keep. */
static int is_too_extreme(const Totals *totals, int kind) {
    if (kind == INT64 && (totals->high >= 0x1p53 || totals->low <= -0x1p53)) return 1;
    return !isfinite(totals->squares) || (totals->squares < 1e-280 && (totals->high != 0 || totals->low != 0));
}

/* Whether a tensor has fills, as masks.py defines them. If so, `rest` and the sketch leave them out. */
static int find_fills(const Cursor *cursor, int64_t count, Sketch sketch, const Totals *all, Totals *rest) {
    *rest = *all;
    if (all->low > FILL) return all->neginf && all->finite;
    if (cursor->kind >= INT64 || all->high <= FILL || fabs(all->high) * GAP > -all->low) return 0;
    *rest = measure(cursor, count, REST, sketch);
    const double least = -GAP * Py_MAX(rest->high, -rest->low);
    if (least >= FILL || measure(cursor, count, FILLS, (Sketch){0}).high <= least) return 1;
    if (sketch.out) measure(cursor, count, ALL, sketch);
    return 0;
}

#define STATISTICS(totals)                                                                                \
    PyFloat_FromDouble((totals).high), PyFloat_FromDouble((totals).low),                                  \
        PyFloat_FromDouble((totals).finite ? (totals).values.sum / (totals).finite : 0.0), PyFloat_FromDouble((totals).norm)

static PyObject *describe_fills(PyObject *type, const Totals *rest) {
    PyObject *fields[] = {PyLong_FromLongLong(rest->neginf), pack_fingerprint(&rest->where, sqrt(rest->neginf)),
                          STATISTICS(*rest), pack_fingerprint(&rest->values, rest->norm)};
    return named_tuple(type, fields, Py_ARRAY_LENGTH(fields));
}

/* The arguments are those of _kernel.pyi. */
static PyObject *summarise(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    if (given != 8 || !is_tuple_type(args[0]) || !is_tuple_type(args[1]))
        return PyErr_Format(PyExc_TypeError, "expected eight arguments, which begin with two tuple types");
    Cursor cursor;
    cursor.kind = (int)PyLong_AsLong(args[2]), cursor.base = PyLong_AsVoidPtr(args[7]);
    Sketch sketch = {.width = PyLong_AsLongLong(args[6])};
    const int64_t count = open_cursor(&cursor, args[3], args[4]);
    if (count < 0) return NULL;
    if (cursor.kind < FLOAT32 || cursor.kind > BOOL || (count && !cursor.base))
        return PyErr_Format(PyExc_ValueError, "expected a known kind and an address that is not null");
    if (sketch.width < 0 || (sketch.width && count % sketch.width))
        return PyErr_Format(PyExc_ValueError, "the width must divide the number of elements");
    PyObject *rows = sketch.width ? PyBytes_FromStringAndSize(NULL, count / sketch.width * ROW_BYTES) : Py_NewRef(Py_None);
    if (!rows) return NULL;
    if (sketch.width) sketch.out = PyBytes_AS_STRING(rows);
    /* Giving up the interpreter costs more than a small tensor does. */
    PyThreadState *released = count > 65536 ? PyEval_SaveThread() : NULL;
    Totals all = measure(&cursor, count, ALL, sketch), rest;
    const int has_fills = find_fills(&cursor, count, sketch, &all, &rest);
    if (released) PyEval_RestoreThread(released);

    if (is_too_extreme(&all, cursor.kind) || (has_fills && is_too_extreme(&rest, cursor.kind))) {
        Py_DECREF(rows);
        Py_RETURN_NONE;
    }
    PyObject *fields[] = {
        STATISTICS(all),
        PyLong_FromLongLong(all.nan),
        PyLong_FromLongLong(all.posinf),
        PyLong_FromLongLong(all.neginf),
        pack_fingerprint(&all.values, all.norm),
        has_fills ? describe_fills(args[1], &rest) : Py_NewRef(Py_None),
        rows,
        args[5] == Py_True ? gather(&cursor, count) : Py_NewRef(Py_None),
    };
    return named_tuple(args[0], fields, Py_ARRAY_LENGTH(fields));
}

static PyMethodDef methods[] = {{"summarise", (PyCFunction)(void (*)(void))summarise, METH_FASTCALL, NULL}, {NULL}};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_kernel", NULL, -1, methods};

PyMODINIT_FUNC PyInit__kernel(void) {
    fill_signs();
    prepare_sketches();
    PyObject *module = PyModule_Create(&definition);
    PyObject *dtypes = Py_BuildValue("(ssssssssss)", "float32", "float64", "float16", "bfloat16", "int64", "int32",
                                     "int16", "int8", "uint8", "bool");
    if (module && PyModule_AddObjectRef(module, "DTYPES", dtypes) < 0) Py_CLEAR(module);
    if (module && PyModule_AddStringConstant(module, "VECTORS", VECTORS) < 0) Py_CLEAR(module);
    Py_XDECREF(dtypes);
    return module;
}
