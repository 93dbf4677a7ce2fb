/* The settings, and what the card says of itself. */
#include "standin.h"

#define NAME(name) #name " "
const char* standin_counter_names = COUNTERS(NAME);
Counters standin_counters;
int64_t standin_capacity, standin_used, standin_pin_limit, standin_pinned, standin_values, standin_late;
int64_t standin_touched;
int major, minor;
static __thread int current;
pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
__thread cudaError_t last_error;
__thread int muted;
__thread int64_t work;

int64_t setting(const char* name, int64_t otherwise) { return getenv(name) ? atoll(getenv(name)) : otherwise; }

__attribute__((constructor)) static void start(void) {
  standin_capacity = setting("STANDIN_MIB", 24 << 10) << 20;
  standin_used = setting("STANDIN_CONTEXT_MIB", 400) << 20;
  standin_pin_limit = setting("STANDIN_PIN_MIB", 1 << 30) << 20;
  standin_values = setting("STANDIN_VALUES", 1);
  standin_late = setting("STANDIN_LATE", 1);
  major = setting("STANDIN_SM", 89) / 10, minor = setting("STANDIN_SM", 89) % 10;
}

cudaError_t cudaGetDeviceCount(int* n) {
  *n = setting("STANDIN_CARDS", 1);
  return 0;
}

cudaError_t cudaGetDevice(int* index) {
  *index = current;
  return 0;
}

int touch(void) {
  if (!(standin_touched >> current & 1)) __atomic_or_fetch(&standin_touched, 1ll << current, __ATOMIC_RELAXED);
  return current;
}

cudaError_t cudaSetDevice(int index) {
  if (index < 0 || index >= setting("STANDIN_CARDS", 1)) return fail(cudaErrorInvalidDevice);
  return current = index, touch(), 0;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return 0;
}

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return 0;
}

cudaError_t cudaPeekAtLastError(void) { return last_error; }

cudaError_t cudaGetLastError(void) {
  cudaError_t error = last_error;
  last_error = 0;
  return error;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp* p, int index) {
  *p = (struct cudaDeviceProp){.totalGlobalMem = standin_capacity,
                               .uuid = {{index + 1}},
                               .pciBusID = 0xE0 + index,
                               .major = major,
                               .minor = minor,
                               .multiProcessorCount = 128,
                               .warpSize = 32,
                               .maxThreadsPerBlock = 1024,
                               .maxThreadsPerMultiProcessor = 1536,
                               .maxBlocksPerMultiProcessor = 24,
                               .maxThreadsDim = {1024, 1024, 64},
                               .maxGridSize = {INT32_MAX, 65535, 65535},
                               .regsPerBlock = 65536,
                               .regsPerMultiprocessor = 65536,
                               .sharedMemPerBlock = 48 << 10,
                               .sharedMemPerBlockOptin = (minor ? 99 : 163) << 10,
                               .sharedMemPerMultiprocessor = (minor ? 100 : 164) << 10,
                               .totalConstMem = 65536,
                               .l2CacheSize = 72 << 20,
                               .memoryBusWidth = 384,
                               .unifiedAddressing = 1,
                               .canMapHostMemory = 1,
                               .asyncEngineCount = 2,
                               .concurrentKernels = 1,
                               .hostRegisterSupported = 1,
                               .canUseHostPointerForRegisteredMem = 1,
                               .textureAlignment = 512,
                               .integrated = setting("STANDIN_INTEGRATED", 0)};
  snprintf(p->name, sizeof p->name, "%s", getenv("STANDIN_NAME") ? getenv("STANDIN_NAME") : "NVIDIA GeForce RTX 4090");
  return 0;
}

cudaError_t cudaDeviceGetAttribute(int* value, enum cudaDeviceAttr a, int index) {
  struct cudaDeviceProp p;
  cudaGetDeviceProperties(&p, index);
  switch (a) {
#define IS(attribute, answer)  \
  case cudaDevAttr##attribute: \
    *value = answer;           \
    return 0;
    IS(ComputeCapabilityMajor, major)
    IS(ComputeCapabilityMinor, minor) IS(MultiProcessorCount, p.multiProcessorCount) IS(MaxThreadsPerBlock, 1024)
        IS(MaxThreadsPerMultiProcessor, 1536) IS(WarpSize, 32) IS(MaxGridDimX, INT32_MAX) IS(MaxGridDimY, 65535)
            IS(MaxGridDimZ, 65535) IS(MaxSharedMemoryPerBlock, p.sharedMemPerBlock)
                IS(MaxSharedMemoryPerBlockOptin, p.sharedMemPerBlockOptin) IS(ClockRate, 2520000)
                    IS(MemoryClockRate, 10501000) IS(MaxSharedMemoryPerMultiprocessor, p.sharedMemPerMultiprocessor)
                        IS(GlobalMemoryBusWidth, 384) default : * value = 0;
    return 0;
  }
}
