#include "kernels.h"

#include <stdarg.h>
#include <stdio.h>

gk_status gk_fail(gk_context *ctx, gk_status status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(ctx->error, sizeof ctx->error, format, arguments);
    va_end(arguments);
    return status;
}
