/* What the files of module `_grpokern` share: its state, and the checking of one call's arguments. */
#ifndef GK_BINDING_H
#define GK_BINDING_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "engine/segments.h"
#include "fingerprint.h"

typedef struct {
    PyObject *unsupported_error;
    PyObject *exchange_name; /* interned, so that a type's cache finds it: a call may import thousands of tensors */
    PyObject *segments_type, *plan_type, *pool_type, *sequence_type;
} gk_module_state;

/* Each adds its functions and types to the module. */
int gk_add_pool(PyObject *module);
int gk_add_step(PyObject *module);
int gk_add_head(PyObject *module);
int gk_add_layer(PyObject *module);
int gk_add_linear(PyObject *module);
int gk_add_dualkv(PyObject *module);
int gk_add_engine(PyObject *module);
int gk_add_fingerprint(PyObject *module);

/* Returns a new reference to the type, which the module holds too. */
PyObject *gk_add_type(PyObject *module, PyType_Spec *spec);
/* Py_XDECREF that keeps a pending exception, since a tensor's deleter may run Python code. */
void gk_let_go(PyObject *object);
/* The last step of a type's tp_dealloc. */
void gk_free_object(PyObject *self);

/* One call from Python. The first error sticks: later steps do nothing, so a function checks once. */
typedef struct {
    gk_context ctx; /* its device is the first tensor's */
    PyObject *module;
    PyObject *capsules; /* keep the tensors' memory alive until the call ends */
    const char *device_from, *dtype_from;
    const char *prefix; /* put before tensor names in messages */
    gk_dtype dtype;     /* that of the first GK_COMPUTE tensor */
    bool failed, open;
} gk_call;

gk_call gk_call_begin(PyObject *module);
/* Sets a Python exception, unless the call has failed already. The format is PyErr_Format's. */
void gk_call_fail(gk_call *call, PyObject *type, const char *format, ...);
/* The type of exception that a status from the engine means. */
PyObject *gk_exception_for(const gk_call *call, gk_status status);
/* Raises it. */
void gk_call_check(gk_call *call, gk_status status);
/* Opens the back end of the call's device on `queue`, a (stream, threads) pair. False on failure. */
bool gk_call_open(gk_call *call, PyObject *queue);
/* Steals `result` and returns it, or NULL if the call has failed. */
PyObject *gk_call_end(gk_call *call, PyObject *result);

/* Unpacks a tuple, unless the call has already failed. */
#define GK_UNPACK(call, ...) (!((call)->failed = (call)->failed || !PyArg_Parse(__VA_ARGS__)))

/* Runs an expression that gives a status, without the GIL, unless the call has failed. */
#define GK_RUN(call, expression)                                                                                       \
    do {                                                                                                               \
        if ((call)->failed) break;                                                                                     \
        PyThreadState *gk_thread = PyEval_SaveThread();                                                                \
        gk_status gk_result = (expression);                                                                            \
        PyEval_RestoreThread(gk_thread);                                                                               \
        gk_call_check(call, gk_result);                                                                                \
    } while (0)

enum {
    /* The element type: one of these. */
    GK_COMPUTE, /* float32, bfloat16 or float16, the same throughout the call */
    GK_FLOAT32,
    GK_INT32,
    GK_INT64,
    GK_UINT8,
    GK_ELEMENT_MASK = 7,
    /* And any of these. */
    GK_WRITTEN = 8,
    GK_OPTIONAL = 16,    /* None gives a NULL view */
    GK_STRIDED = 32,     /* only the last axis need be dense */
    GK_ON_HOST = 64,     /* on the CPU, whatever the call's device */
    GK_OR_FLOAT32 = 128, /* with GK_COMPUTE */
    GK_VECTORS = 256,    /* aligned as a GK_COMPUTE tensor is */
};

enum { GK_ANY = -1, GK_MAX_AXES = 6 };

typedef struct {
    void *data;
    int64_t shape[GK_MAX_AXES], strides[GK_MAX_AXES];
    bool is_float32;
} gk_view;

static inline gk_values gk_values_in(gk_view view) { return (gk_values){.data = view.data, .wide = view.is_float32}; }

/* Views a DLPack tensor that must have this shape. After a failure the view is all zeros. Only a
 * GK_UINT8 tensor may have an axis longer than INT32_MAX. */
gk_view gk_view_of(gk_call *call, PyObject *tensor, const char *name, int flags, int axes, const int64_t *shape);
#define GK_VIEW(call, tensor, name, flags, ...)                                                                        \
    gk_view_of(call, tensor, name, flags, sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t), (int64_t[]){__VA_ARGS__})

#define GK_GAIN(call, tensor, name, flags, length)                                                                     \
    gk_values_in(GK_VIEW(call, tensor, name, GK_COMPUTE | GK_OR_FLOAT32 | (flags), length))

/* Gives `inv_freq`, which may be None, to heads that have their size. */
void gk_read_rotation(gk_call *call, gk_heads *heads, PyObject *inv_freq, const char *name);

/* The memory from the first element of a tensor of any type and layout to its last. */
gk_piece gk_span_of(gk_call *call, PyObject *tensor, const char *name);

/* A writable uint8 tensor of at least `bytes`. */
char *gk_bytes_of(gk_call *call, PyObject *tensor, const char *name, size_t bytes);

/* Fails unless the attention ops of the open back end take these heads in the call's dtype. */
void gk_check_heads(gk_call *call, int64_t q_heads, int64_t kv_heads, int64_t head_dim);
/* The ops without a head size take the same dtypes as attention. */
static inline void gk_check_dtype(gk_call *call) { gk_check_heads(call, 1, 1, 64); }

/* A DualKVPlan that has been uploaded, and was made for this shape and the open call's device. */
gk_placed_plan gk_read_plan(gk_call *call, PyObject *plan, const gk_dualkv_shape *shape);

#endif
