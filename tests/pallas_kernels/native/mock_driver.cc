// Stands in for libcuda.so.1, built against NVIDIA's own header, and prints what it is asked to do as JSON lines.

#include <cstdio>
#include <cstring>

#include "cuda.h"

template <class Handle> static Handle handle(uintptr_t value) { return reinterpret_cast<Handle>(value); }
static const CUcontext kContext = handle<CUcontext>(0xC0);
static const CUmodule kModule = handle<CUmodule>(0xA0);
static const CUfunction kFunction = handle<CUfunction>(0xF0);
static CUcontext current;
static CUresult valid(bool ok) { return ok && current == kContext ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE; }

CUresult cuGetErrorString(CUresult, const char** text) { return *text = "invalid resource handle", CUDA_SUCCESS; }
CUresult cuCtxPushCurrent(CUcontext context) { return current = context, CUDA_SUCCESS; }
CUresult cuCtxPopCurrent(CUcontext* context) { return *context = current, current = nullptr, CUDA_SUCCESS; }

CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  return *context = kContext, stream ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return *module = kModule, valid(memcmp(image, "\177ELF", 4) == 0);
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  printf("{\"function\": \"%s\"}\n", name);
  return *function = kFunction, valid(module == kModule);
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) printf("{\"most_shared\": %d}\n", value);
  return valid(function == kFunction);
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address,
                                const cuuint64_t* shape, const cuuint64_t* strides, const cuuint32_t* block,
                                const cuuint32_t*, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill fill) {
  printf("{\"shape\": [%lu, %lu], \"stride\": %lu, \"block\": [%u, %u], \"bfloat16\": %d, \"swizzle_128\": %d}\n",
         shape[0], shape[1], strides[0], block[0], block[1], type == CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
         swizzle == CU_TENSOR_MAP_SWIZZLE_128B);
  memcpy(map, &address, sizeof address);
  return valid(rank == 2 && uintptr_t(map) % 64 == 0 && !interleave && !fill);
}

// The kernel of the test has 8 parameters and Triton's 2.
CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters, void**) {
  const CUlaunchAttribute& first = config->attrs[0];
  const bool early = config->numAttrs == 1 && first.id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION &&
                     first.value.programmaticStreamSerializationAllowed == 1;
  printf("{\"grid\": [%u, %u, %u], \"threads\": %u, \"shared\": %u, \"stream\": %lu, \"early\": %d, \"parameters\": [",
         config->gridDimX, config->gridDimY, config->gridDimZ, config->blockDimX * config->blockDimY * config->blockDimZ,
         config->sharedMemBytes, uintptr_t(config->hStream), early);
  for (int i = 0; i < 10; ++i) printf("%s%d", i ? ", " : "", *static_cast<int*>(parameters[i]));
  printf("]}\n"), fflush(stdout);
  return valid(function == kFunction);
}
