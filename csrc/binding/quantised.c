#include "quantised.h"

#include "engine/base.h"

gk_matrix gk_read_quantised(gk_call *call, PyObject *tuple, const char *name, int64_t n, int64_t k) {
    PyObject *codes, *table, *scales, *nested_table, *nested_scales, *offset;
    gk_quantised q = {0};
    if (!GK_UNPACK(call, tuple, "(OOOOOOi)", &codes, &table, &scales, &nested_table, &nested_scales, &offset,
                   &q.first_block))
        return (gk_matrix){0};
    const bool nested = nested_table != Py_None;
    const gk_view view = GK_VIEW(call, codes, name, GK_UINT8 | GK_VECTORS, n, k / 2);
    const gk_view all = GK_VIEW(call, scales, "scales", nested ? GK_UINT8 : GK_FLOAT32, GK_ANY);
    q.table = GK_VIEW(call, table, "table of codes", GK_FLOAT32, 16).data, q.scales = all.data;
    if (nested) {
        q.nested_table = GK_VIEW(call, nested_table, "table of scales", GK_FLOAT32, 256).data;
        q.nested_scales =
            GK_VIEW(call, nested_scales, "nested scales", GK_FLOAT32, gk_ceil_div(all.shape[0], GK_NESTED_BLOCKS)).data;
        q.offset = GK_VIEW(call, offset, "offset of scales", GK_FLOAT32, 1).data;
    }
    if (!view.data || k % GK_BLOCK_WEIGHTS != 0 || q.first_block < 0 ||
        q.first_block + view.shape[0] * k / GK_BLOCK_WEIGHTS > all.shape[0])
        gk_call_fail(call, PyExc_ValueError, "%s%s does not fit its scales", call->prefix, name);
    return (gk_matrix){.weight = view.data, .n = (int32_t)view.shape[0], .quantised = q};
}
