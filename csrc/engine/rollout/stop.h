/* Stop strings, matched on the bytes that tokens spell. */
#ifndef GK_STOP_H
#define GK_STOP_H

#include "request.h"

/* Whether a stop string ends inside the sample's last token. It may begin in earlier tokens, the
 * prompt's too. Tokens past the end of `spellings` spell nothing. */
bool gk_stop_reached(const gk_strings *stops, const gk_strings *spellings, const gk_sample *sample);

#endif
