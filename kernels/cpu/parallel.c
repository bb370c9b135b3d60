/* The thread loop under every op: OpenMP threads take tasks from one counter until none is left or
 * the caller is interrupted. */
#include "cpu.h"

#include <stdatomic.h>
#include <stdlib.h>

struct gk_team {
    const gk_context *ctx;
    atomic_int_least64_t next_task;
    atomic_size_t next_workspace;
    atomic_bool stopped;
};

bool gk_stopped(const gk_worker *worker) {
    struct gk_team *team = worker->team;
    if (worker->is_caller && team->ctx->interrupted && team->ctx->interrupted(team->ctx->user))
        atomic_store(&team->stopped, true);
    return atomic_load(&team->stopped);
}

gk_status gk_parallel(gk_context *ctx, gk_task *task, const void *job, int64_t count, size_t workspace_bytes) {
    if (count <= 0) return GK_OK;
    /* All threads or one: libgomp ends the threads that a smaller team leaves out. */
    int threads = count > 1 ? ctx->threads : 1;
    size_t pitch = (workspace_bytes / GK_CACHE_LINE + 1) * GK_CACHE_LINE;
    size_t bytes = pitch * (size_t)threads;
    char *workspaces = aligned_alloc(GK_CACHE_LINE, bytes);
    if (!workspaces) return gk_fail(ctx, GK_NO_MEMORY, "no memory for %zu bytes of thread workspace", bytes);

    struct gk_team team = {.ctx = ctx};
#pragma omp parallel num_threads(threads)
    {
        gk_worker worker = {
            .simd = gk_cpu_simd(ctx),
            .workspace = workspaces + atomic_fetch_add(&team.next_workspace, pitch),
            .team = &team,
        };
#pragma omp master
        worker.is_caller = true;
        while (!gk_stopped(&worker)) {
            int64_t index = atomic_fetch_add(&team.next_task, 1);
            if (index >= count) break;
            task(&worker, job, index);
        }
    }
    free(workspaces);
    return atomic_load(&team.stopped) ? gk_fail(ctx, GK_INTERRUPTED, "interrupted") : GK_OK;
}
