/* Kernels, which are counted and do nothing. */
#include "standin.h"

static struct {
  const void* function;
  const char* name;
} names[1 << 18];

static int name_slot(const void* f) {
  int i = (uintptr_t)f * 0x9E3779B97F4A7C15ull >> 46;
  while (names[i].function && names[i].function != f) i = (i + 1) % (1 << 18);
  return i;
}

const char* standin_last_without_values;

int64_t standin_mute(int change) {
  muted += change;
  return work;
}

int standin_is_muted(void) { return muted; }

void launch(const char* name, void* stream) {
  work++;
  finish(stream_of(stream));
  if (standin_values && !muted) COUNT(launches_without_values, 1), standin_last_without_values = name;
}

/* For a Triton kernel, whose values are Python's to give. */
void standin_launch_triton(void* stream) {
  COUNT(launches, 1), COUNT(triton_launches, 1);
  work++;
  finish(stream_of(stream));
}

cudaError_t cudaLaunchKernel(const void* f, dim3 grid, dim3 block, void** args, size_t shared, cudaStream_t stream) {
  if (!grid.x || !grid.y || !grid.z || grid.y > 65535 || grid.z > 65535) return fail(cudaErrorInvalidConfiguration);
  COUNT(launches, 1), launch(standin_values ? names[name_slot(f)].name : 0, stream);
  return 0;
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* c, const void* f, void** args) {
  return cudaLaunchKernel(f, c->gridDim, c->blockDim, args, 0, c->stream);
}

int __cudaLaunchKernel(void* f, dim3 grid, dim3 block, void** args, size_t shared, cudaStream_t stream) {
  return cudaLaunchKernel(f, grid, block, args, shared, stream);
}

int __cudaGetKernel(const void** kernel, const void* f) {
  *kernel = f;
  return 0;
}

static __thread struct {
  dim3 grid, block;
  size_t shared;
  void* stream;
} calls[8];

static __thread int call_depth;

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void* stream) {
  calls[call_depth++] = (__typeof__(calls[0])){grid, block, shared, stream};
  return 0;
}

int __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, void** stream) {
  __typeof__(calls[0]) call = calls[--call_depth];
  *grid = call.grid, *block = call.block, *shared = call.shared, *stream = call.stream;
  return 0;
}

void** __cudaRegisterFatBinary(void* binary) {
  static void* handle;
  return &handle;
}

void __cudaRegisterFunction(void** handle, const void* f, char* device_function, const char* name) {
  int i = name_slot(f);
  names[i].function = f, names[i].name = name;
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes* a, const void* f) {
  memset(a, 0, sizeof *a);
  a->maxThreadsPerBlock = 1024, a->numRegs = 32, a->maxDynamicSharedSizeBytes = 99 << 10;
  a->ptxVersion = a->binaryVersion = major * 10 + (major == 8 && minor > 6 ? 6 : minor);
  return 0;
}

cudaError_t cudaFuncSetAttribute(const void* f, enum cudaFuncAttribute a, int value) { return 0; }

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* n, const void* f, int b, size_t s,
                                                                   unsigned flags) {
  *n = 4;
  return 0;
}
