/* The insides of PagePool and Sequence, for the decode step. */
#ifndef GK_POOL_H
#define GK_POOL_H

#include "binding.h"
#include "engine/cache.h"

gk_cache *gk_cache_of(PyObject *pool);
/* NULL, and the call has failed, unless `object` is a live sequence of `pool`. */
gk_sequence *gk_sequence_of(gk_call *call, PyObject *pool, PyObject *object, const char *name);
void gk_check_can_grow(gk_call *call, const gk_sequence *sequence, const char *name);

#endif
