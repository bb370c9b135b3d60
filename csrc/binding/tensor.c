/* Checked views of DLPack tensors. NumPy arrays come this way too. */
#include "binding.h"

#include <dlpack/dlpack.h>

static const DLDataType COMPUTE_TYPES[] = {
    [GK_F32] = {kDLFloat, 32, 1}, [GK_BF16] = {kDLBfloat, 16, 1}, [GK_F16] = {kDLFloat, 16, 1}};
static const DLDataType FIXED_TYPES[] = {[GK_FLOAT32] = {kDLFloat, 32, 1},
                                         [GK_INT32] = {kDLInt, 32, 1},
                                         [GK_INT64] = {kDLInt, 64, 1},
                                         [GK_UINT8] = {kDLUInt, 8, 1}};

enum { OFFSET_BITS = 40 }; /* no view starts a terabyte into its storage */

typedef struct {
    char text[160];
} label;

typedef struct {
    gk_call *call;
    const char *name;
    int flags;
} argument;

#define REFUSE(arg, type, format, ...)                                                                                 \
    gk_call_fail((arg)->call, type, "%s%s " format, (arg)->call->prefix, (arg)->name, __VA_ARGS__)

static bool same_type(DLDataType a, DLDataType b) { return a.code == b.code && a.bits == b.bits && a.lanes == b.lanes; }

static label type_label(DLDataType type) {
    static const char *const KINDS[] = {"int", "uint", "float", "handle", "bfloat", "complex", "bool"};
    label l;
    (void)snprintf(l.text, sizeof l.text, "%s%d", type.code <= kDLBool ? KINDS[type.code] : "float", type.bits);
    return l;
}

static label axes_label(const int64_t *sizes, int axes) {
    label l = {""};
    size_t used = 0;
    for (int i = 0; i < axes && used < sizeof l.text; i++) {
        const char *comma = i > 0 ? ", " : "";
        used += (size_t)(sizes[i] == GK_ANY
                             ? snprintf(l.text + used, sizeof l.text - used, "%sany", comma)
                             : snprintf(l.text + used, sizeof l.text - used, "%s%lld", comma, (long long)sizes[i]));
    }
    return l;
}

/* Replaces the exporter's exception with one that names the argument. */
static void refuse_export(const argument *arg) {
    if (!PyErr_ExceptionMatches(PyExc_Exception)) {
        arg->call->failed = true;
        return;
    }
    PyObject *type, *cause, *traceback;
    PyErr_Fetch(&type, &cause, &traceback);
    PyErr_NormalizeException(&type, &cause, &traceback);
    REFUSE(arg, PyExc_TypeError, "can't be read as a DLPack tensor: %S", cause);
    Py_XDECREF(type);
    Py_XDECREF(cause);
    Py_XDECREF(traceback);
}

/* The first tensor picks the call's back end, and the others must follow. */
static void check_device(const argument *arg, int type, int id) {
    gk_call *call = arg->call;
    bool on_cpu = type == kDLCPU || type == kDLCUDAHost;
    const gk_backend *backend = gk_cpu_backend();
    if (on_cpu && (arg->flags & GK_ON_HOST)) return;
    if (!on_cpu && (type != kDLCUDA || (arg->flags & GK_ON_HOST))) {
        REFUSE(arg, PyExc_ValueError, "is on DLPack device type %d: it must be on the CPU%s", type,
               arg->flags & GK_ON_HOST ? "" : " or a CUDA device");
    } else if (!on_cpu) {
#ifdef GK_WITH_CUDA
        backend = gk_cuda_backend();
#else
        const gk_module_state *state = PyModule_GetState(call->module);
        REFUSE(arg, state->unsupported_error,
               "is on cuda:%d, but grpokern was built without CUDA: reinstall it with GRPOKERN_CUDA=1", id);
#endif
    }
    if (!call->ctx.backend) {
        call->ctx.backend = backend;
        call->ctx.device = on_cpu ? 0 : id;
        call->device_from = arg->name;
    } else if (call->ctx.backend != backend || (!on_cpu && call->ctx.device != id)) {
        REFUSE(arg, PyExc_ValueError, "is on device %s:%d, but %s is on %s:%d", backend->name, id, call->device_from,
               call->ctx.backend->name, call->ctx.device);
    }
}

static const char MANAGED[] = "dltensor_versioned";

static void end_loan(PyObject *capsule) {
    DLManagedTensorVersioned *managed = PyCapsule_GetPointer(capsule, MANAGED);
    if (managed->deleter) managed->deleter(managed);
}

/* Through the table of C functions that the tensor's type may offer. Unlike torch's Python methods, which would take
 * most of a call's host time, it passes a tensor that requires a gradient. */
static PyObject *borrow_in_c(const argument *arg, PyObject *tensor) {
    const gk_module_state *state = PyModule_GetState(arg->call->module);
    PyObject *table = PyObject_GetAttr((PyObject *)Py_TYPE(tensor), state->exchange_name);
    const DLPackExchangeAPI *api = table ? PyCapsule_GetPointer(table, "dlpack_exchange_api") : NULL;
    Py_XDECREF(table); /* what it points to lives as long as the process */
    DLManagedTensorVersioned *managed = NULL;
    if (!api || api->header.version.major != 1 || api->managed_tensor_from_py_object_no_sync(tensor, &managed) != 0)
        return NULL;
    PyObject *capsule = PyCapsule_New(managed, MANAGED, end_loan);
    if (!capsule && managed->deleter) managed->deleter(managed);
    return capsule;
}

static PyObject *borrow_in_python(const argument *arg, PyObject *tensor) {
    int type = 0, id = 0;
    PyObject *device = PyObject_CallMethod(tensor, "__dlpack_device__", NULL);
    if (!device || !PyArg_Parse(device, "(ii)", &type, &id)) refuse_export(arg);
    Py_XDECREF(device);
    if (!arg->call->failed) check_device(arg, type, id);
    if (arg->call->failed) return NULL;

    /* Stream -1 asks for no synchronisation: our work joins the caller's own stream. */
    PyObject *keywords = type == kDLCUDA ? Py_BuildValue("{s(ii)si}", "max_version", 1, 0, "stream", -1)
                                         : Py_BuildValue("{s(ii)}", "max_version", 1, 0);
    PyObject *none = keywords ? PyTuple_New(0) : NULL;
    PyObject *method = none ? PyObject_GetAttrString(tensor, "__dlpack__") : NULL;
    PyObject *capsule = method ? PyObject_Call(method, none, keywords) : NULL;
    Py_XDECREF(method);
    Py_XDECREF(none);
    Py_XDECREF(keywords);
    return capsule;
}

static const DLManagedTensorVersioned *import(const argument *arg, PyObject *tensor) {
    PyObject *capsule = borrow_in_c(arg, tensor);
    if (!capsule) {
        PyErr_Clear(); /* if the tensor is at fault, its Python method says so without a C++ stack trace */
        capsule = borrow_in_python(arg, tensor);
    }
    if (arg->call->failed) return NULL;
    /* The capsule is left unconsumed, so its own destructor ends the loan. */
    const DLManagedTensorVersioned *managed = capsule ? PyCapsule_GetPointer(capsule, MANAGED) : NULL;
    if (!managed || PyList_Append(arg->call->capsules, capsule) < 0) {
        refuse_export(arg);
    } else if (managed->version.major != 1) {
        REFUSE(arg, PyExc_TypeError, "uses DLPack version %u, and we read version 1", managed->version.major);
    } else {
        check_device(arg, managed->dl_tensor.device.device_type, managed->dl_tensor.device.device_id);
    }
    Py_XDECREF(capsule);
    return arg->call->failed ? NULL : managed;
}

static void check_type(const argument *arg, DLDataType type) {
    gk_call *call = arg->call;
    int element = arg->flags & GK_ELEMENT_MASK;
    if ((arg->flags & GK_OR_FLOAT32) && same_type(type, COMPUTE_TYPES[GK_F32])) return;
    if (element != GK_COMPUTE) {
        if (same_type(type, FIXED_TYPES[element])) return;
        REFUSE(arg, PyExc_TypeError, "has dtype %s, expected %s", type_label(type).text,
               type_label(FIXED_TYPES[element]).text);
    } else if (call->dtype_from) {
        if (same_type(type, COMPUTE_TYPES[call->dtype])) return;
        REFUSE(arg, PyExc_TypeError, "has dtype %s, but %s has %s", type_label(type).text, call->dtype_from,
               type_label(COMPUTE_TYPES[call->dtype]).text);
    } else {
        call->dtype_from = arg->name;
        for (call->dtype = GK_F32; call->dtype <= GK_F16; call->dtype++) {
            if (same_type(type, COMPUTE_TYPES[call->dtype])) return;
        }
        REFUSE(arg, PyExc_TypeError, "has dtype %s, expected float32, bfloat16 or float16", type_label(type).text);
    }
}

static void check_shape(const argument *arg, const DLTensor *t, int axes, const int64_t *shape) {
    bool matches = t->ndim == axes;
    for (int i = 0; matches && i < axes; i++) {
        matches = shape[i] == GK_ANY || shape[i] == t->shape[i];
        if (t->shape[i] > INT32_MAX && (arg->flags & GK_ELEMENT_MASK) != GK_UINT8) {
            REFUSE(arg, PyExc_ValueError, "has an axis longer than the limit of %d", INT32_MAX);
        }
    }
    if (matches) return;
    REFUSE(arg, PyExc_ValueError, "has shape [%s], expected [%s]", axes_label(t->shape, t->ndim).text,
           axes_label(shape, axes).text);
}

/* torch exports a view into a freed or absent storage with its offset for an address. Most addresses are too high to
 * be one, which saves the call. */
static bool is_only_an_offset(PyObject *tensor, const DLTensor *t) {
    if ((uintptr_t)t->data >> OFFSET_BITS) return false;
    PyObject *offset = PyObject_CallMethod(tensor, "storage_offset", NULL);
    bool same = offset && PyLong_AsSize_t(offset) * (t->dtype.bits / 8) == (uintptr_t)t->data;
    Py_XDECREF(offset);
    PyErr_Clear(); /* other libraries have no such method */
    return same;
}

static void refuse_absent(const argument *arg) {
    REFUSE(arg, PyExc_ValueError, "%s", "has no memory: it may be sharded or offloaded");
}

static gk_view check_memory(const argument *arg, PyObject *tensor, const DLTensor *t) {
    gk_view view = {.data = t->data ? (char *)t->data + t->byte_offset : NULL,
                    .is_float32 = same_type(t->dtype, COMPUTE_TYPES[GK_F32])};
    int64_t dense = 1, element = t->dtype.bits / 8;
    int kind = arg->flags & GK_ELEMENT_MASK;
    bool vectors = t->device.device_type == kDLCUDA && (kind == GK_COMPUTE || (arg->flags & GK_VECTORS));
    int64_t alignment = vectors                                         ? GK_CUDA_ALIGN
                        : kind == GK_UINT8 && (arg->flags & GK_WRITTEN) ? GK_CUDA_ALIGN
                                                                        : element;
    bool usable = true, aligned = (uintptr_t)view.data % (uintptr_t)alignment == 0;
    for (int i = t->ndim - 1; i >= 0; dense *= t->shape[i--]) {
        view.shape[i] = t->shape[i];
        view.strides[i] = t->strides && t->shape[i] > 1 ? t->strides[i] : dense; /* exporters vary on size 1 */
        if (i == t->ndim - 1 || !(arg->flags & GK_STRIDED)) {
            usable &= view.strides[i] == dense;
        } else {
            usable &= view.strides[i] >= (arg->flags & GK_WRITTEN ? t->shape[t->ndim - 1] : 0);
            aligned &= view.strides[i] * element % alignment == 0;
        }
    }
    if (dense == 0) return view;
    if (!usable) {
        REFUSE(arg, PyExc_ValueError, "has strides [%s]: %s", axes_label(view.strides, t->ndim).text,
               arg->flags & GK_STRIDED ? "its last axis must be contiguous, and the others must run forwards"
                                       : "it must be contiguous");
    } else if (!aligned) {
        REFUSE(arg, PyExc_ValueError, "is not aligned: its address and row strides must be multiples of %lld bytes",
               (long long)alignment);
    } else if (!view.data || is_only_an_offset(tensor, t)) {
        refuse_absent(arg);
    }
    return view;
}

gk_view gk_view_of(gk_call *call, PyObject *tensor, const char *name, int flags, int axes, const int64_t *shape) {
    const argument arg = {call, name, flags};
    if (call->failed || (tensor == Py_None && (flags & GK_OPTIONAL))) return (gk_view){0};
    const DLManagedTensorVersioned *managed = import(&arg, tensor);
    if (!managed) return (gk_view){0};
    check_type(&arg, managed->dl_tensor.dtype);
    check_shape(&arg, &managed->dl_tensor, axes, shape);
    if ((flags & GK_WRITTEN) && (managed->flags & DLPACK_FLAG_BITMASK_READ_ONLY)) {
        REFUSE(&arg, PyExc_ValueError, "%s", "is read-only, and we must write to it");
    }
    if (call->failed) return (gk_view){0};
    gk_view view = check_memory(&arg, tensor, &managed->dl_tensor);
    return call->failed ? (gk_view){0} : view;
}

gk_piece gk_span_of(gk_call *call, PyObject *tensor, const char *name) {
    const argument arg = {call, name, 0};
    const DLManagedTensorVersioned *managed = call->failed ? NULL : import(&arg, tensor);
    if (!managed) return (gk_piece){0};
    const DLTensor *t = &managed->dl_tensor;
    int64_t dense = 1, last = 0;
    for (int i = t->ndim - 1; i >= 0; dense *= t->shape[i--]) {
        const int64_t reach = (t->shape[i] - 1) * (t->strides ? t->strides[i] : dense);
        if (reach < 0 && t->shape[i] > 0) REFUSE(&arg, PyExc_ValueError, "%s", "has a stride that runs backwards");
        last += reach;
    }
    if (dense > 0 && (!t->data || is_only_an_offset(tensor, t))) refuse_absent(&arg);
    if (dense == 0 || call->failed) return (gk_piece){0};
    return (gk_piece){(char *)t->data + t->byte_offset, (last + 1) * t->dtype.bits * t->dtype.lanes / 8};
}

char *gk_bytes_of(gk_call *call, PyObject *tensor, const char *name, size_t bytes) {
    gk_view view = GK_VIEW(call, tensor, name, GK_UINT8 | GK_WRITTEN, GK_ANY);
    if ((size_t)view.shape[0] < bytes) {
        gk_call_fail(call, PyExc_ValueError, "%s has %lld bytes, and %zu are needed", name, (long long)view.shape[0],
                     bytes);
    }
    return view.data;
}
