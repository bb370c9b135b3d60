// The CUDA back end's ops, as kernels.h defines them. backend.cu puts them in the table.
#pragma once

#include "kernels.h"

namespace gk {

gk_status upload(gk_context *ctx, void *to, const void *host, size_t bytes);

size_t linear_scratch(int64_t rows, int64_t k, int64_t swiglu_n);
size_t sample_scratch(int64_t rows, int64_t vocab);

gk_tiling default_tiling(const gk_context *ctx, const gk_linear_params *p);
bool can_tile(const gk_context *ctx, const gk_linear_params *p, const gk_tiling *tiling);
int32_t tilings(const gk_context *ctx, const gk_linear_params *p, gk_tiling all[GK_MOST_TILINGS]);
bool takes_quantised(const gk_linear_params *p);

gk_status expand(gk_context *ctx, const gk_expand_params *p);
gk_status norm(gk_context *ctx, const gk_norm_params *p);
gk_status add_norm(gk_context *ctx, const gk_add_norm_params *p);
gk_status token_gate(gk_context *ctx, const gk_token_gate_params *p);
gk_status cap(gk_context *ctx, const gk_cap_params *p);
gk_status linear(gk_context *ctx, const gk_linear_params *p);
gk_status rope_store(gk_context *ctx, const gk_rope_store_params *p);
gk_status gather(gk_context *ctx, const gk_gather_params *p);
gk_status shift(gk_context *ctx, const gk_shift_params *p);
gk_status decode_attention(gk_context *ctx, const gk_decode_attention_params *p);
gk_status output_gate(gk_context *ctx, const gk_output_gate_params *p);
gk_status delta(gk_context *ctx, const gk_delta_params *p);
gk_status route(gk_context *ctx, const gk_route_params *p);
gk_status grouped(gk_context *ctx, const gk_grouped_params *p);
gk_status combine(gk_context *ctx, const gk_combine_params *p);
gk_status sample(gk_context *ctx, const gk_sample_params *p);
gk_status dualkv_plan(gk_context *ctx, gk_dualkv_plan *plan, const gk_dualkv_shape *shape);
gk_status dualkv_forward(gk_context *ctx, const gk_dualkv_params *p);
gk_status dualkv_backward(gk_context *ctx, const gk_dualkv_params *p);
gk_status logprob_forward(gk_context *ctx, const gk_logprob_params *p);
gk_status logprob_backward(gk_context *ctx, const gk_logprob_params *p);
gk_status fingerprint(gk_context *ctx, const gk_fingerprint_params *p);

const gk_training_ops *training_ops();

} // namespace gk
