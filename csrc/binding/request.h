/* A request's way in from Python, and its results' way out. */
#ifndef GK_BINDING_REQUEST_H
#define GK_BINDING_REQUEST_H

#include "binding.h"
#include "engine/rollout/request.h"

/* Reads a grpokern._rollout.request.Request into the zeroed `request`, which the caller destroys even after a failure.
 * It points into tensors that the call's capsules keep alive. */
void gk_read_request(gk_call *call, PyObject *tuple, gk_request *request);
/* The fields of a grpokern._rollout.request.Drawn, for a request that ended well. */
PyObject *gk_results_of(const gk_request *request);
/* A list of plain ints from 0 to INT32_MAX as an array, or None for anything else. */
PyObject *gk_packed_ids(PyObject *module, PyObject *ids);

#endif
