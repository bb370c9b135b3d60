/* Reads the tuples of _score/parameters.py into a layer of the training pass. */
#ifndef GK_TRAINED_H
#define GK_TRAINED_H

#include "binding.h"
#include "engine/training/pass.h"

/* `description` names each parameter by its place in the tuple `tensors`, or -1. `gradients` is None, or has a tensor
 * or None for each of those. The call's dtype must be set. */
void gk_read_trained_layer(gk_call *call, gk_trained_layer *layer, int32_t width, PyObject *description,
                           PyObject *tensors, PyObject *gradients);

#endif
