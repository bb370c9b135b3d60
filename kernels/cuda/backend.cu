// The CUDA back end's table, and its calls of the runtime.
#include "common.cuh"
#include "ops.cuh"

#include <cstdio>
#include <map>
#include <mutex>

namespace gk {

// The limit belongs to the process, so it only ever rises: another thread may be about to launch with more.
gk_status allow_shared(gk_context *ctx, const void *kernel, const Launch &shape) {
    static std::mutex turn;
    static std::map<std::pair<int, const void *>, size_t> limits;
    std::lock_guard<std::mutex> lock(turn);
    size_t &limit = limits[{ctx->device, kernel}];
    if (shape.shared_bytes <= limit) return GK_OK;
    const auto name = cudaFuncAttributeMaxDynamicSharedMemorySize;
    GK_TRY(check(ctx, cudaFuncSetAttribute(kernel, name, static_cast<int>(shape.shared_bytes)), shape.name));
    limit = shape.shared_bytes;
    return GK_OK;
}

namespace {

constexpr int OLDEST_CAPABILITY = 80;
constexpr double SLOW_MEMORY = 250e9; // bytes a second

// The runtime's own words for these two cases don't say what to do.
gk_status explain_driver(gk_context *ctx) {
    int driver = 0;
    cudaDriverGetVersion(&driver);
    cudaGetLastError();
    if (driver == 0) return gk_fail(ctx, GK_DEVICE_ERROR, "no NVIDIA driver was found");
    return gk_fail(ctx, GK_DEVICE_ERROR,
                   "the NVIDIA driver supports CUDA %d.%d, and grpokern was built with CUDA %d.%d: update the driver, "
                   "or rebuild with an older toolkit",
                   driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10);
}

// The driver takes far longer to give a clock than other attributes. A chip that shares the CPU's memory may give none.
double bandwidth_of(int device) {
    static std::mutex turn;
    static std::map<int, double> known;
    std::lock_guard<std::mutex> lock(turn);
    const auto [entry, is_new] = known.try_emplace(device);
    if (is_new) {
        int kilohertz = 0, bits = 0;
        if (cudaDeviceGetAttribute(&kilohertz, cudaDevAttrMemoryClockRate, device) != cudaSuccess ||
            cudaDeviceGetAttribute(&bits, cudaDevAttrGlobalMemoryBusWidth, device) != cudaSuccess)
            cudaGetLastError();
        entry->second = kilohertz > 0 && bits > 0 ? 2e3 * kilohertz * bits / 8 : SLOW_MEMORY;
    }
    return entry->second;
}

gk_status open(gk_context *ctx) {
    cudaError_t error = cudaGetDevice(&ctx->outer_device);
    if (error == cudaErrorInsufficientDriver) return explain_driver(ctx);
    GK_TRY(check(ctx, error, "CUDA can't start"));
    int major = 0, minor = 0;
    auto read = [&](int *value, cudaDeviceAttr name) {
        return check(ctx, cudaDeviceGetAttribute(value, name, ctx->device), "device");
    };
    GK_TRY(read(&major, cudaDevAttrComputeCapabilityMajor));
    GK_TRY(read(&minor, cudaDevAttrComputeCapabilityMinor));
    GK_TRY(read(&ctx->processors, cudaDevAttrMultiProcessorCount));
    GK_TRY(read(&ctx->shared_bytes, cudaDevAttrMaxSharedMemoryPerMultiprocessor));
    ctx->bytes_per_second = bandwidth_of(ctx->device);
    ctx->capability = 10 * major + minor;
    if (ctx->capability < OLDEST_CAPABILITY) {
        return gk_fail(ctx, GK_UNSUPPORTED, "cuda:%d is sm_%d, and grpokern needs sm_%d or newer", ctx->device,
                       ctx->capability, OLDEST_CAPABILITY);
    }
    return check(ctx, cudaSetDevice(ctx->device), "device");
}

void close(gk_context *ctx) {
    if (ctx->outer_device != ctx->device) cudaSetDevice(ctx->outer_device);
}

void describe(gk_context *ctx, char *text, size_t size) {
    cudaDeviceProp device = {};
    cudaGetDeviceProperties(&device, ctx->device);
    snprintf(text, size, "%.128s, sm_%d, %.0f GiB, %s kernels, built with CUDA %d.%d", device.name, ctx->capability,
             static_cast<double>(device.totalGlobalMem) / (1 << 30), on_hopper(ctx) ? "Hopper" : "portable",
             CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10);
}

gk_status supports(gk_context *ctx, gk_dtype dtype, int32_t head_dim) {
    if (dtype == GK_F32)
        return gk_fail(ctx, GK_UNSUPPORTED, "dtype float32 is not supported on a GPU: use bfloat16 or float16");
    if (head_dim >= 16 && head_dim <= GK_MAX_HEAD_DIM && head_dim % 16 == 0) return GK_OK;
    return gk_fail(ctx, GK_UNSUPPORTED, "head size %d is not supported on a GPU, only multiples of 16 up to %d",
                   head_dim, GK_MAX_HEAD_DIM);
}

gk_status wait(gk_context *ctx) { return check(ctx, cudaStreamSynchronize(stream_of(ctx)), "wait"); }

gk_status download(gk_context *ctx, void *host, const void *from, size_t bytes) {
    GK_TRY(check(ctx, cudaMemcpyAsync(host, from, bytes, cudaMemcpyDeviceToHost, stream_of(ctx)), "download"));
    return wait(ctx);
}

gk_status copy(gk_context *ctx, void *to, const void *from, size_t bytes) {
    return check(ctx, cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream_of(ctx)), "copy");
}

gk_status zero(gk_context *ctx, void *to, size_t bytes) {
    return check(ctx, cudaMemsetAsync(to, 0, bytes, stream_of(ctx)), "zero");
}

// Captures on a stream of its own: the default stream can't be captured, and the caller's may be shared.
gk_status graph_begin(gk_context *ctx) {
    cudaStream_t stream;
    GK_TRY(check(ctx, cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "capture"));
    if (cudaError_t error = cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed)) {
        cudaStreamDestroy(stream);
        return check(ctx, error, "capture");
    }
    ctx->outer_stream = ctx->stream;
    ctx->stream = stream;
    ctx->capturing = true;
    return GK_OK;
}

gk_status graph_end(gk_context *ctx, void **executable) {
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t instance = nullptr;
    cudaError_t error = cudaStreamEndCapture(stream_of(ctx), &graph);
    if (error == cudaSuccess) error = cudaGraphInstantiate(&instance, graph, 0);
    if (graph) cudaGraphDestroy(graph);
    cudaStreamDestroy(stream_of(ctx));
    ctx->stream = ctx->outer_stream;
    ctx->capturing = false;
    *executable = error == cudaSuccess ? instance : nullptr;
    return check(ctx, error, "capture");
}

gk_status graph_launch(gk_context *ctx, void *graph) {
    return check(ctx, cudaGraphLaunch(static_cast<cudaGraphExec_t>(graph), stream_of(ctx)), "decode step");
}

void graph_free(void *graph) { cudaGraphExecDestroy(static_cast<cudaGraphExec_t>(graph)); }

gk_backend make_table() {
    gk_backend table = {};
    table.name = "cuda";
    table.max_rows = 1024;
    table.block_rows = 4096;
    table.items_per_processor = 6; // two waves of three resident blocks
    table.busy_percent = 45;
    table.narrow_keys = 2560;
    table.open = open;
    table.close = close;
    table.describe = describe;
    table.supports = supports;
    table.upload = upload;
    table.download = download;
    table.copy = copy;
    table.zero = zero;
    table.wait = wait;
    table.graph_begin = graph_begin;
    table.graph_end = graph_end;
    table.graph_launch = graph_launch;
    table.graph_free = graph_free;
    table.linear_scratch = linear_scratch;
    table.sample_scratch = sample_scratch;
    table.default_tiling = default_tiling;
    table.can_tile = can_tile;
    table.tilings = tilings;
    table.takes_quantised = takes_quantised;
    table.expand = expand;
    table.norm = norm;
    table.add_norm = add_norm;
    table.output_gate = output_gate;
    table.token_gate = token_gate;
    table.cap = cap;
    table.delta = delta;
    table.linear = linear;
    table.rope_store = rope_store;
    table.gather = gather;
    table.shift = shift;
    table.decode_attention = decode_attention;
    table.route = route;
    table.grouped = grouped;
    table.combine = combine;
    table.sample = sample;
    table.dualkv_plan = dualkv_plan;
    table.dualkv_forward = dualkv_forward;
    table.dualkv_backward = dualkv_backward;
    table.logprob_forward = logprob_forward;
    table.logprob_backward = logprob_backward;
    table.fingerprint = fingerprint;
    table.training = training_ops();
    return table;
}

} // namespace
} // namespace gk

const gk_backend *gk_cuda_backend(void) {
    static const gk_backend table = gk::make_table();
    return &table;
}
