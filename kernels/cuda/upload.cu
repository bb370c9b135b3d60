// Copies from host memory that the caller may change or free at once.
//
// cudaMemcpyAsync does not promise to have read pageable memory when it returns. So the bytes go through a ring of
// pinned slots, and a slot is written again only after the copy out of it has ended.
#include "common.cuh"
#include "ops.cuh"

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>

namespace gk {
namespace {

constexpr size_t SLOT_BYTES = 64 << 10; // a decode step's tables fit in one
constexpr int SLOTS = 128;              // the host waits only when it is this many copies ahead

struct Ring {
    char *memory;
    cudaEvent_t copied[SLOTS];
    int next;
};

cudaError_t send(Ring &ring, char *to, const char *host, size_t bytes, cudaStream_t stream) {
    cudaEvent_t &copied = ring.copied[ring.next];
    cudaError_t error = copied ? cudaEventSynchronize(copied) : cudaEventCreate(&copied, cudaEventDisableTiming);
    if (!error && !ring.memory) error = cudaMallocHost(&ring.memory, SLOTS * SLOT_BYTES);
    if (error) return error;
    char *slot = ring.memory + ring.next * SLOT_BYTES;
    ring.next = (ring.next + 1) % SLOTS;
    memcpy(slot, host, bytes);
    error = cudaMemcpyAsync(to, slot, bytes, cudaMemcpyHostToDevice, stream);
    return error ? error : cudaEventRecord(copied, stream);
}

} // namespace

gk_status upload(gk_context *ctx, void *to, const void *host, size_t bytes) {
    cudaStreamCaptureStatus capture;
    GK_TRY(check(ctx, cudaStreamIsCapturing(stream_of(ctx), &capture), "upload"));
    if (capture != cudaStreamCaptureStatusNone)
        return gk_fail(ctx, GK_INVALID, "this call plans on the host, so a CUDA graph can't capture it");

    static std::mutex turn;
    static std::map<int, Ring> rings; // by device; they last as long as the process
    std::lock_guard<std::mutex> lock(turn);
    for (size_t at = 0; at < bytes; at += SLOT_BYTES) {
        cudaError_t error = send(rings[ctx->device], static_cast<char *>(to) + at, static_cast<const char *>(host) + at,
                                 std::min(SLOT_BYTES, bytes - at), stream_of(ctx));
        GK_TRY(check(ctx, error, "upload"));
    }
    return GK_OK;
}

} // namespace gk
