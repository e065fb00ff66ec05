/* `StepRecording.read_tensor` through `Readings.entry`, for the commonest readings: those that repeat the one before,
   and finite floats that are new. It hands all others back to Python. tests/pytorch/test_without_kernels.py holds the
   two to each other. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <math.h>

/* The fields of the tuples in readings.py and summary.py. */
enum { LATEST, UNCHANGED, READ, DETAILS, ADD_BLOCK, NOTE, FAIL, EXACT_TYPE, READING_TYPE, SUMMARY_TYPE, STATE_FIELDS };
enum { DESCRIPTION, CONTENT, ELEMENTS, ENTRY, DETAIL, READING_FIELDS };
enum { MAX, MIN, MEAN, NORM, NANS, POSINF, NEGINF, FINGERPRINT, MASKED, SKETCH, VALUES };
#define AT PyTuple_GET_ITEM

static struct {
    PyObject *name, *sketched, *allocates, *dtype, *origin, *dot, *of_summary[VALUES + 1];
} words;

typedef struct {
    PyObject *state, *record, *produced, *tensor, *path;
} Request;

static PyObject *row_of(const Request *request) {
    PyObject *row = PyObject_GetAttr(request->record, words.name);
    if (PyUnicode_GET_LENGTH(request->path)) PyUnicode_Append(&row, words.dot), PyUnicode_Append(&row, request->path);
    return row;
}

/* These three give -1 after an error. */
static int flag_of(PyObject *record, PyObject *word) {
    PyObject *flag = PyObject_GetAttr(record, word);
    const int is_set = flag ? PyObject_IsTrue(flag) : -1;
    Py_XDECREF(flag);
    return is_set;
}

static int is_same(PyObject *before, PyObject *content, PyObject *values) {
    PyObject *elements = AT(before, ELEMENTS);
    const int equal = PyObject_RichCompareBool(AT(before, CONTENT), content, Py_EQ);
    return equal != 1 || elements == Py_None || values == Py_None ? equal : PyObject_RichCompareBool(elements, values, Py_EQ);
}

static int is_finite_float(PyObject *state, PyObject *description, PyObject *summary) {
    if (AT(summary, MASKED) != Py_None || !isfinite(PyFloat_AsDouble(AT(summary, NORM)))) return 0;
    for (int count = NANS; count <= NEGINF; count++)
        if (PyObject_IsTrue(AT(summary, count))) return 0;
    PyObject *dtype = PyObject_GetItem(description, words.dtype);
    PyObject *exact = dtype ? PyObject_CallOneArg(AT(state, EXACT_TYPE), dtype) : NULL;
    const int is_float = exact ? exact == Py_None : -1;
    Py_XDECREF(dtype);
    Py_XDECREF(exact);
    return is_float;
}

static PyObject *new_entry(PyObject *state, PyObject *description, PyObject *summary, PyObject *row) {
    static const int COPIED[] = {FINGERPRINT, MAX, MIN, MEAN, NORM};
    PyObject *entry = PyDict_Copy(description);
    int failed = !entry || PyDict_SetItem(entry, words.origin, row);
    for (size_t k = 0; !failed && k < Py_ARRAY_LENGTH(COPIED); k++)
        failed = PyDict_SetItem(entry, words.of_summary[COPIED[k]], AT(summary, COPIED[k]));
    for (int field = SKETCH; !failed && field <= VALUES && AT(state, ADD_BLOCK) != Py_None; field++) {
        if (AT(summary, field) == Py_None) continue;
        PyObject *offset = PyObject_CallOneArg(AT(state, ADD_BLOCK), AT(summary, field));
        failed = !offset || PyDict_SetItem(entry, words.of_summary[field], offset);
        Py_XDECREF(offset);
    }
    if (failed) Py_CLEAR(entry);
    return entry;
}

static PyObject *new_reading(PyObject *state, PyObject *const *fields) {
    PyObject *reading = PyType_GenericAlloc((PyTypeObject *)AT(state, READING_TYPE), READING_FIELDS);
    for (int k = 0; reading && k < READING_FIELDS; k++) PyTuple_SET_ITEM(reading, k, Py_NewRef(fields[k]));
    return reading;
}

/* `Readings._note`. */
static PyObject *note(const Request *request, PyObject *description, PyObject *summary, PyObject *detail, PyObject *before) {
    PyObject *state = request->state, *content = NULL, *row = NULL, *entry = NULL, *reading = NULL;
    const int unset = request->produced == Py_True ? flag_of(request->record, words.allocates) : 0;
    int is_common = !unset && (PyObject *)Py_TYPE(summary) == AT(state, SUMMARY_TYPE);
    if (unset < 0 || (is_common && !(content = PyTuple_GetSlice(summary, 0, MASKED)))) goto done;
    if (is_common && before != Py_None) {
        const int same = is_same(before, content, AT(summary, VALUES));
        const int repeats = same == 1 && PyLong_AsLong(AT(before, DETAIL)) >= PyLong_AsLong(detail)
            ? PyObject_RichCompareBool(AT(before, DESCRIPTION), description, Py_EQ) : 0;
        if (repeats == 1) reading = Py_NewRef(before);
        if (same < 0 || repeats) goto done;
        is_common = !same && PyTuple_Check(AT(before, CONTENT));
    }
    if (is_common) is_common = is_finite_float(state, description, summary);
    if (is_common < 0 || !(row = row_of(request))) goto done;
    if (!is_common)
        reading = PyObject_CallFunctionObjArgs(AT(state, NOTE), description, summary, detail, before, row,
                                               unset ? Py_True : Py_False, NULL);
    else if ((entry = new_entry(state, description, summary, row)))
        reading = new_reading(state, (PyObject *[]){description, content, AT(summary, VALUES), entry, detail});
done:
    Py_XDECREF(content);
    Py_XDECREF(row);
    Py_XDECREF(entry);
    return reading;
}

static PyObject *read_anew(const Request *request, PyObject *detail, PyObject *before) {
    PyObject *given = PyObject_Vectorcall(AT(request->state, READ), (PyObject *[]){request->tensor, detail}, 2, NULL);
    PyObject *pair = given ? PySequence_Tuple(given) : NULL, *description, *summary, *reading = NULL;
    if (pair && PyArg_UnpackTuple(pair, "read", 2, 2, &description, &summary))
        reading = note(request, description, summary, detail, before);
    Py_XDECREF(given);
    Py_XDECREF(pair);
    return reading;
}

/* `Readings.entry`. */
static PyObject *entry_of(const Request *request) {
    PyObject *state = request->state, *latest = AT(state, LATEST);
    const int sketched = flag_of(request->record, words.sketched);
    PyObject *key = sketched < 0 ? NULL : PyLong_FromVoidPtr(request->tensor);
    if (!key) return NULL;
    PyObject *detail = AT(AT(state, DETAILS), sketched), *before = Py_XNewRef(PyDict_GetItem(latest, key));
    if (before) PyDict_DelItem(latest, key);
    if (!before || request->produced == Py_True) Py_XSETREF(before, Py_NewRef(Py_None));
    PyObject *vouching = before == Py_None ? NULL : PyDict_GetItem(AT(state, UNCHANGED), key);
    const int holds = vouching && PyLong_AsUnsignedLong(vouching) == PyThread_get_thread_ident() &&
                      PyLong_AsLong(AT(before, DETAIL)) >= PyLong_AsLong(detail);
    PyObject *reading = holds ? Py_NewRef(before) : read_anew(request, detail, before);
    PyObject *entry = reading && !PyDict_SetItem(latest, key, reading) ? Py_NewRef(AT(reading, ENTRY)) : NULL;
    Py_DECREF(key);
    Py_DECREF(before);
    Py_XDECREF(reading);
    return entry;
}

static PyObject *report_failure(const Request *request) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    PyObject *row = row_of(request);
    PyObject *entry = row ? PyObject_CallFunctionObjArgs(AT(request->state, FAIL), request->tensor, row, error, NULL) : NULL;
    Py_XDECREF(type);
    Py_XDECREF(error);
    Py_XDECREF(traceback);
    Py_XDECREF(row);
    return entry;
}

/* The arguments are those of _readings.pyi. */
static PyObject *read_tensor(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    if (given != 6 || !PyTuple_Check(args[0]) || PyTuple_GET_SIZE(args[0]) != STATE_FIELDS || !PyUnicode_Check(args[5]))
        return PyErr_Format(PyExc_TypeError, "expected a state, a record, a list, a flag, a tensor and a path");
    const Request request = {args[0], args[1], args[3], args[4], args[5]};
    if (args[2] != Py_None) {
        PyObject *named = PyTuple_Pack(2, request.path, request.tensor);
        const int failed = !named || PyList_Append(args[2], named);
        Py_XDECREF(named);
        if (failed) return NULL;
    }
    PyObject *entry = entry_of(&request);
    return entry || !PyErr_ExceptionMatches(PyExc_Exception) ? entry : report_failure(&request);
}

static PyMethodDef methods[] = {{"read_tensor", (PyCFunction)(void (*)(void))read_tensor, METH_FASTCALL, NULL}, {NULL}};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_readings", NULL, -1, methods};

PyMODINIT_FUNC PyInit__readings(void) {
    static const char *const KEYS[] = {"Max", "Min", "Mean", "Norm", [FINGERPRINT] = "fingerprint", [SKETCH] = "sketch", "values"};
    for (int field = 0; field <= VALUES; field++)
        if (KEYS[field]) words.of_summary[field] = PyUnicode_InternFromString(KEYS[field]);
    words.name = PyUnicode_InternFromString("name"), words.sketched = PyUnicode_InternFromString("sketched");
    words.allocates = PyUnicode_InternFromString("allocates"), words.dtype = PyUnicode_InternFromString("dtype");
    words.origin = PyUnicode_InternFromString("origin"), words.dot = PyUnicode_InternFromString(".");
    return PyErr_Occurred() ? NULL : PyModule_Create(&definition);
}
