/* A product with its finish: one kernel where the back end has it, and else its plain ops in turn. */
#ifndef GK_PRODUCT_H
#define GK_PRODUCT_H

#include "work.h"

/* Not for the head's finishes. A gate's `both` and `d_mixed` must be given, since the plain ops pass through them;
 * `both` is sure to be written only with `keeps_both`. */
gk_status gk_run_product(const gk_work *work, gk_product_params p, bool keeps_both);

#endif
