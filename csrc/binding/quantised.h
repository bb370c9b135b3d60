/* Reads python/grpokern/_models/quantised.py's tuple. */
#ifndef GK_BINDING_QUANTISED_H
#define GK_BINDING_QUANTISED_H

#include "binding.h"

/* A matrix [n, k] with no bias or adapter. `n` may be GK_ANY. */
gk_matrix gk_read_quantised(gk_call *call, PyObject *tuple, const char *name, int64_t n, int64_t k);

#endif
