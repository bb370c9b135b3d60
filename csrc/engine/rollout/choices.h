/* The experts' choices behind a prompt's keys, which may come from the cache: the tree keeps them beside its pages. */
#ifndef GK_CHOICES_H
#define GK_CHOICES_H

#include "request.h"
#include "tree.h"

/* Brings a prefill chunk's choices to the tree. `slots` is on the host, with -1 for a token that is not stored. */
gk_status gk_store_choices(gk_context *ctx, gk_tree *tree, const gk_model *m, const gk_pass *pass,
                           const int32_t *slots);
/* Once the keys of a running prompt are stored. The first ones stay, should it be computed again. */
void gk_note_prompt_choices(const gk_tree *tree, gk_prompt *prompt);

#endif
