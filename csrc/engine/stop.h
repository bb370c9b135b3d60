/* Stop strings, matched on the bytes that tokens spell. */
#ifndef GK_STOP_H
#define GK_STOP_H

#include "scheduler.h"

/* String i is bytes[ends[i - 1] .. ends[i]), with ends[-1] taken as 0. Host memory. */
typedef struct {
    const uint8_t *bytes;
    const int32_t *ends;
    int32_t count;
} gk_strings;

/* Whether a stop string ends inside the sample's last token. It may begin in earlier tokens, the
 * prompt's too. Tokens past the end of `spellings` spell nothing. */
bool gk_stop_reached(const gk_strings *stops, const gk_strings *spellings, const gk_sample *sample);

#endif
