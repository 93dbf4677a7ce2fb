/* The driver, NVML and cuBLAS. Their arguments are mostly ignored, so they are declared without them. */
#include "standin.h"

// clang-format off
#define ACCEPT(name) int name() { return 0; }
#define CREATE(name) int name(void **handle) { *handle = calloc(1, sizeof(void *)); return 0; }
#define DESTROY(name) int name(void *handle) { free(handle); return 0; }
#define ANSWER(name, answer) int name(void *handle, int *out) { *out = answer; return 0; }
#define BLAS(name) int name(void **handle) { COUNT(blas_calls, 1), launch(#name, *handle); return 0; }
ACCEPT(__cudaRegisterFatBinaryEnd) ACCEPT(__cudaUnregisterFatBinary) ACCEPT(__cudaRegisterVar)
ACCEPT(cuInit) ACCEPT(cuCtxSetCurrent) ACCEPT(cuFuncSetAttribute) ACCEPT(cuLogsRegisterCallback)
ACCEPT(cuLogsUnregisterCallback)
/* Triton's driver module links against these. Inductor loads it even to compile for the CPU. */
#define REFUSE(name) int name() { return cudaErrorNotSupported; }
REFUSE(cuCtxGetDevice) REFUSE(cuCtxGetLimit) REFUSE(cuCtxSetLimit) REFUSE(cuDriverGetVersion) REFUSE(cuFuncGetAttribute)
REFUSE(cuFuncSetCacheConfig) REFUSE(cuModuleUnload) REFUSE(cuPointerGetAttribute)
CREATE(cuModuleLoadData) CREATE(cuModuleGetFunction)
static int context_made;
int cuCtxGetCurrent(void **context) { *context = &context_made; return 0; }
int cuDevicePrimaryCtxRetain(void **context) { return cuCtxGetCurrent(context); }
int cuDevicePrimaryCtxGetState(int index, unsigned *flags, int *active) {
  return *flags = 0, *active = standin_touched >> index & 1, 0;
}
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceGetAttribute(int *value, int a, int index) { return cudaDeviceGetAttribute(value, a, index); }
int cuGetErrorString(int error, const char **text) { *text = "the stand-in driver does not have this call"; return 0; }
int cuLaunchKernel(void *f, unsigned a, unsigned b, unsigned c, unsigned d, unsigned e, unsigned g,
    unsigned shared, void *stream) {
  return COUNT(launches, 1), launch("a kernel compiled at run time", stream), 0;
}
ACCEPT(cuMemSetAccess)
static int unsupported(void) { return cudaErrorNotSupported; }
cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **f, unsigned version, unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *status) {
  *f = unsupported;
#define KNOWN(function) if (!strcmp(name, #function)) *f = function;
  KNOWN(cuDeviceGet) KNOWN(cuDeviceGetAttribute) KNOWN(cuGetErrorString) KNOWN(cuCtxGetCurrent) KNOWN(cuCtxSetCurrent)
  KNOWN(cuLogsRegisterCallback) KNOWN(cuLogsUnregisterCallback) KNOWN(cuMemGetAllocationGranularity)
  KNOWN(cuMemAddressReserve)
  KNOWN(cuMemAddressFree) KNOWN(cuMemCreate) KNOWN(cuMemRelease) KNOWN(cuMemMap) KNOWN(cuMemUnmap) KNOWN(cuMemSetAccess)
  if (status) *status = cudaDriverEntryPointSuccess;
  return 0;
}

ACCEPT(nvmlInit) ACCEPT(nvmlInit_v2) ACCEPT(nvmlShutdown) ACCEPT(nvmlDeviceGetHandleByPciBusId_v2)
ACCEPT(nvmlDeviceGetGpuFabricInfoV)
ACCEPT(nvmlDeviceGetNvLinkRemoteDeviceType) ACCEPT(nvmlDeviceGetNvLinkRemotePciInfo_v2)
ANSWER(nvmlDeviceGetComputeRunningProcesses, 0)
int nvmlDeviceGetCount_v2(int *n) { return cudaGetDeviceCount(n); }
int nvmlSystemGetCudaDriverVersion_v2(int *version) { return cudaDriverGetVersion(version); }

CREATE(cublasCreate_v2) DESTROY(cublasDestroy_v2)
int cublasSetStream_v2(void **handle, void *stream) { *handle = stream; return 0; }
ACCEPT(cublasSetWorkspace_v2) ACCEPT(cublasSetMathMode) ACCEPT(cublasSetPointerMode_v2) ACCEPT(cublasSetSmCountTarget)
ANSWER(cublasGetMathMode, 0) ANSWER(cublasGetPointerMode_v2, 0)
#define BLAS_TYPES(name) BLAS(cublasS##name) BLAS(cublasD##name) BLAS(cublasC##name) BLAS(cublasZ##name)
BLAS_TYPES(gemm_v2) BLAS_TYPES(gemv_v2) BLAS_TYPES(gemmStridedBatched) BLAS_TYPES(trsm_v2) BLAS_TYPES(trsmBatched)
BLAS(cublasGemmEx) BLAS(cublasSgemmEx) BLAS(cublasGemmStridedBatchedEx) BLAS(cublasDotEx) BLAS(cublasSdot_v2)
BLAS(cublasDdot_v2)
BLAS(cublasCdotc_v2) BLAS(cublasCdotu_v2) BLAS(cublasZdotc_v2) BLAS(cublasZdotu_v2)
CREATE(cublasLtCreate) CREATE(cublasLtMatmulDescCreate) CREATE(cublasLtMatmulPreferenceCreate)
CREATE(cublasLtMatrixLayoutCreate)
DESTROY(cublasLtDestroy) DESTROY(cublasLtMatmulDescDestroy) DESTROY(cublasLtMatmulPreferenceDestroy)
DESTROY(cublasLtMatrixLayoutDestroy)
ACCEPT(cublasLtMatmulDescSetAttribute) ACCEPT(cublasLtMatmulPreferenceSetAttribute)
ACCEPT(cublasLtMatrixLayoutSetAttribute)
typedef void *P;
int cublasLtMatmulAlgoGetHeuristic(P h, P op, P a, P b, P c, P d, P preference, int wanted, P results, int *found) {
  *found = 1; return 0;
}
int cublasLtMatmul(P h, P op, P alpha, P a, P la, P b, P lb, P beta, P c, P lc, P d, P ld, P algo, P space,
    size_t n, P stream) {
  return COUNT(blas_calls, 1), launch("cublasLtMatmul", stream), 0;
}
