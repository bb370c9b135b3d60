/* Reads a model's tensors, from a grpokern._models.weights.Weights, into the engine's description. */
#ifndef GK_WEIGHTS_H
#define GK_WEIGHTS_H

#include "binding.h"
#include "engine/model.h"

/* The caller frees m->layers, even after a failure. The tensors stay alive until the call ends. */
void gk_read_model(gk_call *call, PyObject *weights, gk_model *m);

#endif
