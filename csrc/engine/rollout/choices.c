#include "choices.h"

#include <string.h>

/* Prefill ends at the last keys that it stores, and so skips the experts from that layer on. */
static int32_t layers_that_chose(const gk_model *m) {
    int32_t count = 0;
    for (int32_t i = 0; i + 1 < m->storing_layers; i++) count += m->layers[i].experts.count > 0;
    return count;
}

gk_status gk_store_choices(gk_context *ctx, gk_tree *tree, const gk_model *m, const gk_pass *pass,
                           const int32_t *slots) {
    const int64_t tokens = pass->tokens, layers = layers_that_chose(m), top_k = m->top_k;
    if (tokens == 0 || m->sparse_layers == 0) return GK_OK;
    const size_t bytes = (size_t)(layers * tokens * top_k) * sizeof(int32_t);
    int32_t *chosen = bytes > 0 ? malloc(bytes) : NULL;
    if (bytes > 0 && !chosen) return gk_no_host_memory(ctx);
    const gk_status status = chosen ? ctx->backend->download(ctx, chosen, pass->choices, bytes) : GK_OK;
    for (int64_t token = 0; status == GK_OK && token < tokens; token++) {
        if (slots[token] < 0) continue;
        int16_t *to = gk_slot_choices(tree, slots[token]);
        memset(to, 0xFF, (size_t)tree->choice_width * sizeof *to);
        for (int64_t layer = 0; chosen && layer < layers; layer++) {
            for (int64_t i = 0; i < top_k; i++) *to++ = (int16_t)chosen[(layer * tokens + token) * top_k + i];
        }
    }
    free(chosen);
    return status;
}

void gk_note_prompt_choices(const gk_tree *tree, gk_prompt *prompt) {
    const int64_t width = tree->choice_width;
    for (int64_t *done = &prompt->choices.count; *done < (prompt->length - 1) * width; *done += width) {
        memcpy(prompt->choices.at + *done, gk_slot_choices(tree, gk_slot(&prompt->path, (int32_t)(*done / width))),
               (size_t)width * sizeof(int16_t));
    }
}
