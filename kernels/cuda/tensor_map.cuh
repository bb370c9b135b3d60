// Describes 16-bit tensors to Hopper's copy engine, for boxes whose rows are 128 swizzled bytes.
#pragma once

#include "common.cuh"

#include <cudaTypedefs.h>

namespace gk {

// Dimensions run from the dense one outwards. `strides` are those of the others, in bytes.
template <int RANK>
gk_status encode_map(gk_context *ctx, CUtensorMap *map, const void *data, const cuuint64_t (&sizes)[RANK],
                     const cuuint64_t (&strides)[RANK - 1], const cuuint32_t (&box)[RANK]) {
    static const auto encode = [] {
        void *function = nullptr;
        cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
        return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
    }();
    if (encode == nullptr) return gk_fail(ctx, GK_DEVICE_ERROR, "the driver has no cuTensorMapEncodeTiled");
    const cuuint32_t dense[] = {1, 1, 1};
    CUresult result = encode(map, CU_TENSOR_MAP_DATA_TYPE_UINT16, RANK, const_cast<void *>(data), sizes, strides, box,
                             dense, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    if (result == CUDA_SUCCESS) return GK_OK;
    return gk_fail(ctx, GK_INVALID,
                   "the copy engine can't read a tensor whose rows are %llu bytes apart: driver error %d",
                   static_cast<unsigned long long>(strides[RANK - 2]), result);
}

} // namespace gk
