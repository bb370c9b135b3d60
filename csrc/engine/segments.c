#include "segments.h"

gk_status gk_segments_link(gk_context *ctx, gk_segment *segments, int32_t count, int32_t *tokens) {
    int32_t end = 0;
    for (int32_t s = 0; s <= count; s++) {
        /* The subtrees between the last segment and this one's parent end here. */
        int32_t parent = s < count ? segments[s].parent : -1, open = s - 1;
        if (parent < -1 || parent >= s) {
            return gk_fail(ctx, GK_INVALID, "parents[%d] is %d: it must be -1 or an earlier segment", s, parent);
        }
        for (; open > parent; open = segments[open].parent) segments[open].subtree_end = end;
        if (open != parent) {
            return gk_fail(ctx, GK_INVALID,
                           "parents[%d] is %d, whose subtree has ended: segments must be in depth-first order", s,
                           parent);
        }
        if (s == count) break;
        if (segments[s].length < 0) {
            return gk_fail(ctx, GK_INVALID, "lengths[%d] is %d: it can't be negative", s, segments[s].length);
        }
        if (segments[s].length > GK_MAX_TOKENS - end) {
            return gk_fail(ctx, GK_INVALID, "lengths add up to more than the limit of %d tokens", GK_MAX_TOKENS);
        }
        segments[s].start = end;
        segments[s].position = parent < 0 ? 0 : segments[parent].position + segments[parent].length;
        end += segments[s].length;
    }
    *tokens = end;
    return GK_OK;
}

int32_t gk_window_in_effect(const gk_segment *segments, int32_t count, int32_t window) {
    for (int32_t s = 0; s < count; s++) {
        if (segments[s].position + segments[s].length > window) return window;
    }
    return 0;
}
