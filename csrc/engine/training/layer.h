/* A decoder layer's forward and backward over packed tokens. The residual and its gradient are fp32 [tokens, width]. */
#ifndef GK_LAYER_H
#define GK_LAYER_H

#include "layout.h"

/* `out` gets the next layer's residual, or in a mode with a backward, the gradient of `residual`. */
gk_status gk_run_layer(const gk_pass *pass, const gk_trained_layer *layer, const gk_layout *layout, gk_mode mode,
                       float *out, const float *residual, const float *d_out);

#endif
