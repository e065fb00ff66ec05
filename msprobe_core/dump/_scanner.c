/* Take the writer's lines apart for the index, as forms.py takes a record apart. They are JSON without spaces. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <string.h>

enum { DEEPEST = 1000 };
enum { NAME, MODULE, LINK, POSITION, HEAD_ITEMS };
enum { HEADS, FORMS, COUNTS, TENSORS, STARTS };

typedef struct {
    const char *start, *end;
} Span;

typedef struct {
    const char *at, *end;
    Span *tensors; /* of this line */
    Py_ssize_t count;
} Scanner;

#define IS(span, word) ((span).end - (span).start == sizeof(word) - 1 && !memcmp((span).start, word, sizeof(word) - 1))

/* A bytes object ends with a zero, which is no mark, so this never passes the end. */
static int take(Scanner *scanner, char mark) { return *scanner->at == mark && ++scanner->at; }

/* This and the next two return 0 if the text is not as expected. */
static int pass_string(Scanner *scanner) {
    if (!take(scanner, '"')) return 0;
    for (const char *quote; (quote = memchr(scanner->at, '"', scanner->end - scanner->at));) {
        const char *escapes = quote;
        while (escapes[-1] == '\\') escapes--;
        scanner->at = quote + 1;
        if ((quote - escapes) % 2 == 0) return 1;
    }
    return 0;
}

static int pass_key(Scanner *scanner, Span *key) {
    key->start = scanner->at;
    if (!pass_string(scanner)) return 0;
    key->end = scanner->at;
    return take(scanner, ':');
}

/* Notes the tensors in it: the outermost objects with a text as their `type`, if they have a `shape`. */
static int pass_value(Scanner *scanner, int depth) {
    const char *start = scanner->at;
    if (depth > DEEPEST) return 0;
    if (*start == '"') return pass_string(scanner);
    if (take(scanner, '[')) {
        while (!take(scanner, ']')) {
            if (!pass_value(scanner, depth + 1)) return 0;
            take(scanner, ',');
        }
        return 1;
    }
    if (!take(scanner, '{')) {
        while (*scanner->at && *scanner->at != ',' && *scanner->at != ']' && *scanner->at != '}') scanner->at++;
        return scanner->at > start;
    }
    const Py_ssize_t count = scanner->count;
    int has_type = 0, has_shape = 0;
    for (Span key; !take(scanner, '}'); take(scanner, ',')) {
        if (!pass_key(scanner, &key)) return 0;
        has_type |= IS(key, "\"type\"") && *scanner->at == '"';
        has_shape |= IS(key, "\"shape\"");
        if (!pass_value(scanner, depth + 1)) return 0;
    }
    if (has_type) scanner->count = count;
    if (has_type && has_shape) scanner->tensors[scanner->count++] = (Span){start, scanner->at};
    return 1;
}

static char *copy(char *to, const char *start, const char *end) { return (char *)memcpy(to, start, end - start) + (end - start); }

/* Takes over the reference to `item`, which may be NULL after an error. */
static int append(PyObject *list, PyObject *item) {
    const int done = item && !PyList_Append(list, item);
    Py_XDECREF(item);
    return done;
}

/* Which item of the head a member of a record is, or 0. */
static int head_item(Span key, Span value) {
    if (*value.start == '"') return IS(key, "\"module\"") ? MODULE : IS(key, "\"parent\"") || IS(key, "\"forward\"") ? LINK : 0;
    return IS(key, "\"position\"") && value.start + strspn(value.start, "0123456789") == value.end ? POSITION : 0;
}

static int scan_line(Scanner *scanner, const char *text, char *buffer, PyObject **results) {
    static const char NONE[] = "null";
    Span head[HEAD_ITEMS] = {{NONE, NONE + 4}, {NONE, NONE + 4}, {NONE, NONE + 4}, {NONE, NONE + 4}};
    if (!pass_key(scanner, &head[NAME]) || !take(scanner, '{')) return 0;
    const char *copied = scanner->at;
    char *out = buffer;
    scanner->count = 0;
    for (Span key; !take(scanner, '}'); take(scanner, ',')) {
        const Py_ssize_t first = scanner->count;
        if (!pass_key(scanner, &key) || !pass_value(scanner, 0)) return 0;
        const Span value = {key.end + 1, scanner->at};
        const int item = head_item(key, value);
        if (item) head[item] = value, out = copy(out, copied, value.start), copied = value.end;
        for (const Span *tensor = scanner->tensors + first; tensor < scanner->tensors + scanner->count; tensor++) {
            out = copy(out, copied, tensor->start), *out++ = '\1', copied = tensor->end;
            if (!append(results[TENSORS], PyBytes_FromStringAndSize(tensor->start, tensor->end - tensor->start))) return 0;
            if (!append(results[STARTS], PyLong_FromSsize_t(tensor->start - text))) return 0;
        }
    }
    out = copy(out, copied, scanner->at);
    if (!append(results[FORMS], PyBytes_FromStringAndSize(buffer, out - buffer))) return 0;
    out = buffer;
    for (int item = 0; item < HEAD_ITEMS; item++) *out++ = item ? ',' : '[', out = copy(out, head[item].start, head[item].end);
    *out++ = ']';
    return append(results[HEADS], PyBytes_FromStringAndSize(buffer, out - buffer)) &&
           append(results[COUNTS], PyLong_FromSsize_t(scanner->count));
}

/* The argument and the results are those of _scanner.pyi. */
static PyObject *scan(PyObject *module, PyObject *given) {
    char *text;
    Py_ssize_t size;
    if (PyBytes_AsStringAndSize(given, &text, &size) < 0) return NULL;
    Scanner scanner = {text, text + size, PyMem_New(Span, size / sizeof "{\"type\":\"\",\"shape\":" + 1), 0};
    char *buffer = PyMem_Malloc(size + sizeof "[,null,null,null]");
    PyObject *results = Py_BuildValue("([][][][][])");
    int done = results && ((scanner.tensors && buffer) || PyErr_NoMemory());
    while (done && scanner.at < scanner.end) {
        done = scan_line(&scanner, text, buffer, PySequence_Fast_ITEMS(results));
        done = done && (scanner.at == scanner.end || (take(&scanner, ',') && take(&scanner, '\n')));
    }
    PyMem_Free(scanner.tensors), PyMem_Free(buffer);
    if (done) return results;
    Py_XDECREF(results);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyMethodDef methods[] = {{"scan", scan, METH_O, NULL}, {NULL}};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_scanner", NULL, -1, methods};

PyMODINIT_FUNC PyInit__scanner(void) { return PyModule_Create(&definition); }
