/* How the engine, which runs without the GIL, calls back into Python. */
#ifndef GK_HOOKS_H
#define GK_HOOKS_H

#include "binding.h"
#include "engine/rollout/buffers.h"

/* What another thread may ask of a run. */
enum { GK_GO_ON, GK_RETURN_SOON, GK_STOP_NOW };

typedef struct {
    PyObject *allocate;

    /* For the length of one call. */
    gk_call *call;
    PyObject *look, *observer; /* or None */
    const int32_t *signal;
    double next_look;
    bool raised;
} gk_hooks;

gk_allocator gk_allocator_of(gk_hooks *hooks);
/* Makes a run's context call `look` now and then, and check for Ctrl-C with it; tell `observer`; and heed `signal`. */
void gk_watch(gk_hooks *hooks, PyObject *look, PyObject *observer, const int32_t *signal);

static inline int32_t gk_signal(const gk_hooks *hooks) { return __atomic_load_n(hooks->signal, __ATOMIC_RELAXED); }

#endif
