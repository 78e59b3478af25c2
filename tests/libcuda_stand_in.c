// Stands in for NVIDIA's driver. Each launch goes to `on_launch`, read through the real header's types.
#include <cuda.h>

int (*on_launch)(CUfunction function, const long long *config, void **parameters);
long long encodings;

CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction function, void **parameters, void **extra) {
    long long said[] = {c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX, c->blockDimY, c->blockDimZ,
                        c->sharedMemBytes, (long long)c->hStream, (long long)extra, c->numAttrs, 0, 0, 0, 0, 0, 0};
    for (unsigned n = 0; n < c->numAttrs; n++) {
        CUlaunchAttributeValue v = c->attrs[n].value;
        switch (c->attrs[n].id) {
        case CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION: said[10] = v.programmaticStreamSerializationAllowed; break;
        case CU_LAUNCH_ATTRIBUTE_COOPERATIVE: said[11] = v.cooperative; break;
        case CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE: said[12] = v.clusterSchedulingPolicyPreference; break;
        case CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION: said[13] = v.clusterDim.x, said[14] = v.clusterDim.y, said[15] = v.clusterDim.z; break;
        default: return CUDA_ERROR_INVALID_VALUE;
        }
    }
    return on_launch ? on_launch(function, said, parameters) : CUDA_SUCCESS;
}

// The address, and a hash of everything else.
CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address,
                                const cuuint64_t *shape, const cuuint64_t *strides, const cuuint32_t *box,
                                const cuuint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
    cuuint64_t hash = (type * 31 + swizzle) * 31 + fill;
    for (unsigned n = 0; n < rank; n++) hash = ((hash * 31 + shape[n]) * 31 + box[n]) * 31 + (n ? strides[n - 1] : 0);
    for (int n = 0; n < 16; n++) map->opaque[n] = n ? hash + n : (cuuint64_t)address;
    encodings++;
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr pointer) {
    *(CUdeviceptr *)value = pointer;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    *context = (CUcontext)1;
    return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char **text) {
    *text = "refused by the stand-in";
    return CUDA_SUCCESS;
}
