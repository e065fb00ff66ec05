/* Read a strided tensor of any common dtype in row-major order. Shared by the kernels. */
#pragma once
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC optimize("no-trapping-math") /* changes no result; without it, loops that compare floats stay scalar */
#endif
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__) && defined(__GLIBC__) && defined(__GNUC__) && !defined(__clang__)
#if __GNUC__ >= 12 /* level 3 is AVX2 with fused multiply-add */
#define PER_PROCESSOR __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#else
#define PER_PROCESSOR __attribute__((target_clones("avx512f", "avx2", "default")))
#endif
#define VECTORS (__builtin_cpu_supports("avx512f") ? "AVX-512" : __builtin_cpu_supports("avx2") ? "AVX2" : "SSE2")
#else
#define PER_PROCESSOR
#define VECTORS "the compiler's default"
#endif
#define INLINE static inline __attribute__((always_inline))

enum { FLOAT32, FLOAT64, FLOAT16, BFLOAT16, INT64, INT32, INT16, INT8, UINT8, BOOL };
enum { MAX_DIMS = 64, LANES = 16, LEAD_ELEMENTS = 2048 };

/* A position in a strided tensor, whose axes have been merged wherever they are contiguous. */
typedef struct {
    const char *base;
    int kind, dims;
    int64_t offset, shape[MAX_DIMS], stride[MAX_DIMS], index[MAX_DIMS];
} Cursor;

INLINE float from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* Masks instead of branches, so that it is vectorised. */
INLINE float from_half(uint16_t half) {
    const uint32_t magnitude = half & 0x7FFFu, negative = (uint32_t)(half & 0x8000u) << 16;
    const uint32_t is_special = -(uint32_t)(magnitude >= 0x7C00u), is_subnormal = -(uint32_t)(magnitude < 0x400u);
    const uint32_t normal = (magnitude << 13) + 0x38000000u + (is_special & 0x38000000u);
    const float small = (float)(int32_t)magnitude * 0x1p-24f;
    uint32_t subnormal;
    memcpy(&subnormal, &small, sizeof subnormal);
    return from_bits((subnormal & is_subnormal) | (normal & ~is_subnormal) | negative);
}

/* Move on by `run` elements, which end in the present run of the last axis. */
INLINE void advance(Cursor *cursor, int64_t run) {
    const int last = cursor->dims - 1;
    cursor->index[last] += run, cursor->offset += run * cursor->stride[last];
    for (int axis = last; axis > 0 && cursor->index[axis] == cursor->shape[axis]; axis--) {
        cursor->offset += cursor->stride[axis - 1] - cursor->shape[axis] * cursor->stride[axis];
        cursor->index[axis] = 0, cursor->index[axis - 1]++;
    }
}

#define WIDEN_SOME(type, expression, lanes)                 \
    _Pragma("omp simd") for (int k = 0; k < (lanes); k++) { \
        const type x = from[i + k];                         \
        out[i + k] = expression;                            \
    }
#define WIDEN(type, expression)                                                                             \
    for (const type *from = (const type *)cursor->base + cursor->offset; left--; from += gap, out += run) { \
        int64_t i = 0;                                                                                      \
        if (step == 1) {                                                                                    \
            for (; i + LANES <= run; i += LANES) {                                                          \
                __builtin_prefetch(from + i + lead, 0, 2);                                                  \
                WIDEN_SOME(type, expression, LANES)                                                         \
            }                                                                                               \
            if (i + LANES / 2 <= run) {                                                                     \
                WIDEN_SOME(type, expression, LANES / 2)                                                     \
                i += LANES / 2;                                                                             \
            }                                                                                               \
        }                                                                                                   \
        for (int64_t k = i; k < run; k++) {                                                                 \
            const type x = from[k * step];                                                                  \
            out[k] = expression;                                                                            \
        }                                                                                                   \
    }                                                                                                       \
    break;

/* Copy the next `count` elements, in row-major order: `take` as doubles, `take_floats` as floats. Whole runs of the
   last axis are taken together, as far as the axis before it goes, and the processor is told which come next. */
#define DEFINE_TAKE(name, result)                                                                                              \
    INLINE void name(Cursor *cursor, result *restrict out, int64_t count) {                                                    \
        const int last = cursor->dims - 1, outer = last ? last - 1 : 0;                                                        \
        const int64_t length = cursor->shape[last], step = cursor->stride[last], gap = last ? cursor->stride[outer] : 0;       \
        const int64_t lead = last && length <= LEAD_ELEMENTS ? (int)LEAD_ELEMENTS / (int)length * gap : 0;                     \
        while (count > 0) {                                                                                                    \
            const int64_t run = Py_MIN(count, length - cursor->index[last]);                                                   \
            const int64_t runs = last && run == length ? Py_MIN(count / run, cursor->shape[outer] - cursor->index[outer]) : 1; \
            int64_t left = runs;                                                                                               \
            switch (cursor->kind) {                                                                                            \
            case FLOAT32: WIDEN(float, x)                                                                                      \
            case FLOAT64: WIDEN(double, x)                                                                                     \
            case FLOAT16: WIDEN(uint16_t, from_half(x))                                                                        \
            case BFLOAT16: WIDEN(uint16_t, from_bits((uint32_t)x << 16))                                                       \
            case INT64: WIDEN(int64_t, x)                                                                                      \
            case INT32: WIDEN(int32_t, x)                                                                                      \
            case INT16: WIDEN(int16_t, x)                                                                                      \
            case INT8: WIDEN(int8_t, x)                                                                                        \
            case UINT8: WIDEN(uint8_t, x)                                                                                      \
            default: WIDEN(uint8_t, x != 0)                                                                                    \
            }                                                                                                                  \
            count -= runs * run, cursor->index[outer] += runs - 1, cursor->offset += (runs - 1) * gap;                         \
            advance(cursor, run);                                                                                              \
        }                                                                                                                      \
    }
DEFINE_TAKE(take, double)
DEFINE_TAKE(take_floats, float)

/* Returns the number of elements, or -1 with an exception set. */
static inline int64_t open_cursor(Cursor *cursor, PyObject *shape, PyObject *strides) {
    if (!PyTuple_Check(shape) || !PyTuple_Check(strides) || PyTuple_GET_SIZE(shape) >= MAX_DIMS ||
        PyTuple_GET_SIZE(shape) != PyTuple_GET_SIZE(strides)) {
        PyErr_SetString(PyExc_ValueError, "shape and strides must be tuples of one length");
        return -1;
    }
    int64_t count = 1;
    cursor->dims = 1, cursor->offset = 0, cursor->shape[0] = cursor->stride[0] = 1, cursor->index[0] = 0;
    for (Py_ssize_t axis = 0; axis < PyTuple_GET_SIZE(shape); axis++) {
        const int64_t size = PyLong_AsLongLong(PyTuple_GET_ITEM(shape, axis));
        const int64_t stride = PyLong_AsLongLong(PyTuple_GET_ITEM(strides, axis));
        int last = cursor->dims - 1;
        if (size == 1) continue;
        if (count == 1 || cursor->stride[last] == size * stride) cursor->shape[last] *= size;
        else last = cursor->dims++, cursor->shape[last] = size, cursor->index[last] = 0;
        cursor->stride[last] = stride, count *= size;
    }
    return PyErr_Occurred() ? -1 : count;
}
