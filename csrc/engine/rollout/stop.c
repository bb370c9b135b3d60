#include "stop.h"

typedef struct {
    const uint8_t *bytes;
    int32_t length;
} text;

static text string_at(const gk_strings *strings, int32_t index) {
    if (index >= strings->count) return (text){0};
    int32_t begin = index > 0 ? strings->ends[index - 1] : 0;
    return (text){strings->bytes + begin, strings->ends[index] - begin};
}

/* Token 0 is the first draw; the prompt's tokens have negative numbers. */
static text spelling_of(const gk_strings *spellings, const gk_sample *sample, int64_t token) {
    return string_at(spellings, gk_sample_token(sample, sample->prompt->length + token));
}

/* Compares backwards, from the end of `piece`, which starts the last token. */
static bool ends_with(text stop, text piece, const gk_strings *spellings, const gk_sample *sample) {
    int64_t token = sample->draws.count - 1;
    while (stop.length > 0) {
        while (piece.length == 0) {
            if (--token < -sample->prompt->length) return false;
            piece = spelling_of(spellings, sample, token);
        }
        if (stop.bytes[--stop.length] != piece.bytes[--piece.length]) return false;
    }
    return true;
}

bool gk_stop_reached(const gk_strings *stops, const gk_strings *spellings, const gk_sample *sample) {
    for (int32_t i = 0; i < stops->count; i++) {
        for (text piece = spelling_of(spellings, sample, sample->draws.count - 1); piece.length > 0; piece.length--) {
            if (ends_with(string_at(stops, i), piece, spellings, sample)) return true;
        }
    }
    return false;
}
