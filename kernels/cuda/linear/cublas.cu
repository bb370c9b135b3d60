// cuBLAS, loaded at first use, so that the module imports without it and shares torch's copy.
#include "cublas.cuh"
#include "cuda/common.cuh"

#include <dlfcn.h>

#include <map>
#include <mutex>

namespace gk {
namespace {

// From cuBLAS's stable ABI. Its headers aren't in every toolkit that can build us.
constexpr int AS_IS = 0, TRANSPOSED = 1, COMPUTE_32F = 68, DEFAULT_ALGORITHM = -1;
constexpr int NO_REDUCED_PRECISION_REDUCTION = 16, ALLOCATION_FAILED = 3;

struct Library {
    int (*create)(void **);
    int (*set_math_mode)(void *, int);
    int (*set_stream)(void *, cudaStream_t);
    int (*set_workspace)(void *, void *, size_t);
    int (*gemm)(void *, int, int, int, int, int, const float *, const void *, cudaDataType, int, const void *,
                cudaDataType, int, const float *, void *, cudaDataType, int, int, int);
};

template <typename Function> bool find(Function *&function, void *library, const char *name) {
    function = reinterpret_cast<Function *>(dlsym(library, name));
    return function != nullptr;
}

bool load(Library &api) {
    for (int loaded_only : {RTLD_NOLOAD, 0}) {
        for (const char *name : {"libcublas.so.13", "libcublas.so.12"}) {
            if (void *library = dlopen(name, RTLD_NOW | loaded_only)) {
                return find(api.create, library, "cublasCreate_v2") &&
                       find(api.set_math_mode, library, "cublasSetMathMode") &&
                       find(api.set_stream, library, "cublasSetStream_v2") &&
                       find(api.set_workspace, library, "cublasSetWorkspace_v2") &&
                       find(api.gemm, library, "cublasGemmEx");
            }
        }
    }
    return false;
}

gk_status check_cublas(gk_context *ctx, int status, const char *what) {
    if (status == 0) return GK_OK;
    if (status == ALLOCATION_FAILED) return gk_fail(ctx, GK_NO_MEMORY, "out of memory: %s", what);
    return gk_fail(ctx, GK_DEVICE_ERROR, "%s failed with status %d", what, status);
}

cudaDataType type_of(gk_dtype dtype) {
    return dtype == GK_F32 ? CUDA_R_32F : dtype == GK_F16 ? CUDA_R_16F : CUDA_R_16BF;
}

} // namespace

gk_status cublas_gemm(gk_context *ctx, const gk_multiply_params *p) {
    // A handle carries a stream and a workspace, so threads take turns with it.
    static std::mutex turn;
    static Library api;
    static std::map<int, void *> handles;
    std::lock_guard<std::mutex> lock(turn);
    if (!api.gemm && !load(api)) {
        return gk_fail(ctx, GK_DEVICE_ERROR, "cuBLAS 12 or 13 could not be loaded: install a torch built for CUDA");
    }
    void *&handle = handles[ctx->device];
    if (!handle) {
        void *created = nullptr;
        GK_TRY(check_cublas(ctx, api.create(&created), "cublasCreate"));
        handle = created;
        GK_TRY(check_cublas(ctx, api.set_math_mode(handle, NO_REDUCED_PRECISION_REDUCTION), "cublasSetMathMode"));
    }
    GK_TRY(check_cublas(ctx, api.set_stream(handle, stream_of(ctx)), "cublasSetStream"));
    GK_TRY(check_cublas(ctx, api.set_workspace(handle, p->workspace, CUBLAS_WORKSPACE_BYTES), "cublasSetWorkspace"));

    const gk_event event = {nullptr, "cublas", -1, -1};
    if (is_observed(ctx)) ctx->observe(ctx->user, &event);
    // cuBLAS is column-major, so it computes out^T = b a^T.
    const cudaDataType type = type_of(p->dtype), out_type = p->out.wide ? CUDA_R_32F : type;
    auto stride = [](const gk_array &array) { return static_cast<int>(array.stride); };
    int status = api.gemm(handle, p->b_transposed ? AS_IS : TRANSPOSED, p->a_transposed ? TRANSPOSED : AS_IS, p->n,
                          p->m, p->k, &p->alpha, p->b.data, type, stride(p->b), p->a.data, type, stride(p->a), &p->beta,
                          p->out.data, out_type, stride(p->out), COMPUTE_32F, DEFAULT_ALGORITHM);
    return check_cublas(ctx, status, "cublasGemmEx");
}

} // namespace gk
