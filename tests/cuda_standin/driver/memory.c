/* The card's memory, pinned memory and copies.
 *
 * Device addresses fault when the host touches them, as a card's do. Their bytes lie SPAN further on. */
#include "standin.h"

#define SPAN (1ull << 40)
#define PAGE (2ull << 20) /* what cudaMalloc rounds up to */

static char* base;

typedef struct {
  char* at;
  size_t size;
} Range;

typedef struct {
  Range items[1 << 16];
  int count;
} Ranges; /* sorted, disjoint */

static Ranges device_blocks, pinned_blocks;

static int after(Ranges* r, const char* p) { /* the first range that ends past p */
  int low = 0, high = r->count;
  while (low < high) {
    int middle = (low + high) / 2;
    if (r->items[middle].at + r->items[middle].size > p)
      high = middle;
    else
      low = middle + 1;
  }
  return low;
}

static int overlaps(Ranges* r, const char* p, size_t n) {
  int i = after(r, p);
  return i < r->count && r->items[i].at < p + n;
}

static int holds(Ranges* r, const char* p, size_t n) {
  int i = after(r, p);
  return i < r->count && r->items[i].at <= p && p + n <= r->items[i].at + r->items[i].size;
}

static void add(Ranges* r, char* p, size_t n) {
  int i = after(r, p);
  memmove(r->items + i + 1, r->items + i, (r->count++ - i) * sizeof(Range));
  r->items[i] = (Range){p, n};
}

static size_t take(Ranges* r, char* p) {
  int i = after(r, p);
  if (i == r->count || r->items[i].at != p) return 0;
  size_t size = r->items[i].size;
  memmove(r->items + i, r->items + i + 1, (--r->count - i) * sizeof(Range));
  return size;
}

static int card; /* a process has memory on one */

int on_device(const void* p) { return base && (char*)p >= base && (char*)p < base + SPAN; }

void* standin_bytes(const void* p) { return (char*)p + (on_device(p) ? SPAN : 0); }

static void* map(void* at, size_t n, int protection) {
  return mmap(at, n, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (at ? MAP_FIXED : 0), -1, 0);
}

static char* reserve(size_t n) {
  card = touch();
  if (!base) base = (char*)(((uintptr_t)map(0, 2 * SPAN + PAGE, PROT_NONE) + PAGE - 1) & -PAGE);
  char* at = base;
  for (int i = 0; i < device_blocks.count && at + n > device_blocks.items[i].at; i++)
    at = device_blocks.items[i].at + device_blocks.items[i].size;
  add(&device_blocks, at, n);
  return at;
}

static int charge(size_t n) {
  if (standin_used + (int64_t)n > standin_capacity) return COUNT(failed_mallocs, 1), 0;
  return COUNT(mallocs, 1), standin_used += n, 1;
}

cudaError_t cudaMalloc(void** p, size_t n) {
  LOCKED;
  if (!n) return *p = 0, 0;
  if (!charge(n = (n + PAGE - 1) & -PAGE)) return fail(cudaErrorMemoryAllocation);
  map((char*)(*p = reserve(n)) + SPAN, n, PROT_READ | PROT_WRITE);
  return 0;
}

cudaError_t cudaFree(void* p) {
  LOCKED;
  if (!p) return 0;
  finish_all();
  size_t n = take(&device_blocks, p);
  if (!n) return fail(cudaErrorInvalidValue);
  map((char*)p + SPAN, n, PROT_NONE);
  COUNT(frees, 1), standin_used -= n;
  return 0;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  COUNT(mem_get_infos, 1), touch();
  *total = standin_capacity, *free = standin_capacity > standin_used ? standin_capacity - standin_used : 0;
  return 0;
}

static cudaError_t pin(void* p, size_t n) {
  LOCKED;
  touch();
  if (!p || !n) return fail(cudaErrorInvalidValue);
  if (overlaps(&pinned_blocks, p, n)) return fail(cudaErrorHostMemoryAlreadyRegistered);
  if (standin_pinned + (int64_t)n > standin_pin_limit) return fail(cudaErrorMemoryAllocation);
  add(&pinned_blocks, p, n), standin_pinned += n;
  return 0;
}

static size_t unpin(void* p) {
  LOCKED;
  touch();
  finish_all();
  size_t n = take(&pinned_blocks, p);
  standin_pinned -= n;
  return n;
}

cudaError_t cudaHostRegister(void* p, size_t n, unsigned flags) {
  cudaError_t error = pin(p, n);
  if (error)
    COUNT(failed_host_registers, 1);
  else
    COUNT(host_registers, 1), COUNT(host_registered_bytes, n);
  return error;
}

cudaError_t cudaHostUnregister(void* p) {
  return COUNT(host_unregisters, 1), unpin(p) ? 0 : fail(cudaErrorHostMemoryNotRegistered);
}

cudaError_t cudaHostAlloc(void** p, size_t n, unsigned flags) {
  COUNT(host_allocs, 1);
  if (!n) return *p = 0, 0;
  cudaError_t error = pin(*p = map(0, n, PROT_READ | PROT_WRITE), n);
  if (error) munmap(*p, n);
  return error;
}

cudaError_t cudaFreeHost(void* p) {
  if (p) munmap(p, unpin(p));
  return 0;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes* a, const void* p) {
  LOCKED;
  memset(a, 0, sizeof *a);
  a->type = on_device(p)                  ? cudaMemoryTypeDevice
            : holds(&pinned_blocks, p, 1) ? cudaMemoryTypeHost
                                          : cudaMemoryTypeUnregistered;
  a->device = card, a->devicePointer = a->type ? (void*)p : 0, a->hostPointer = on_device(p) ? 0 : (void*)p;
  return 0;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t n, enum cudaMemcpyKind kind, cudaStream_t stream) {
  LOCKED;
  int in = on_device(to), out = on_device(from);
  if (!n) return 0;
  if ((in && !holds(&device_blocks, to, n)) || (out && !holds(&device_blocks, from, n)))
    return fail(cudaErrorInvalidValue);
  const char* host = in ? from : to;
  int pinned = in != out && holds(&pinned_blocks, host, n);
  /* CUDA refuses a range that is partly pinned. One that was pinned in several calls is refused too, to be safe. */
  if (in != out && !pinned && overlaps(&pinned_blocks, host, n)) {
    COUNT(partly_pinned_copies, 1);
    return fail(cudaErrorInvalidValue);
  }
#define TALLY(name) COUNT(name, 1), COUNT(name##_bytes, n)
  if (in && out)
    TALLY(d2d);
  else if (in)
    pinned ? (TALLY(h2d_pinned)) : (TALLY(h2d_pageable));
  else if (out)
    pinned ? (TALLY(d2h_pinned)) : (TALLY(d2h_pageable));
  work++;
  if (pinned && !muted) return enqueue(stream_of(stream), (Job){.to = to, .from = from, .size = n}), 0;
  finish(stream_of(stream));
  if (!muted)
    move(to, from, n);
  else if (!in)
    memset(to, 0, n);
  return 0;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t n, enum cudaMemcpyKind kind) {
  cudaError_t error = cudaMemcpyAsync(to, from, n, kind, 0);
  return error ? error : cudaStreamSynchronize(0);
}

cudaError_t cudaMemsetAsync(void* p, int value, size_t n, cudaStream_t stream) {
  COUNT(memsets, 1), work++;
  finish(stream_of(stream));
  if (!muted && (standin_values || n <= 4096)) memset(standin_bytes(p), value, n);
  return 0;
}

cudaError_t cudaMemset(void* p, int value, size_t n) { return cudaMemsetAsync(p, value, n, 0); }

/* For expandable_segments. A handle is its size. */
int cuMemGetAllocationGranularity(size_t* size) {
  *size = PAGE;
  return 0;
}

int cuMemAddressReserve(char** p, size_t n) {
  LOCKED;
  *p = reserve(n);
  return 0;
}

int cuMemAddressFree(char* p) {
  LOCKED;
  take(&device_blocks, p);
  return 0;
}

int cuMemCreate(size_t* handle, size_t n) {
  LOCKED;
  return charge(*handle = n) ? 0 : cudaErrorMemoryAllocation;
}

int cuMemRelease(size_t handle) {
  LOCKED;
  COUNT(frees, 1), standin_used -= handle;
  return 0;
}

int cuMemMap(char* p, size_t n) {
  map(p + SPAN, n, PROT_READ | PROT_WRITE);
  return 0;
}

int cuMemUnmap(char* p, size_t n) {
  map(p + SPAN, n, PROT_NONE);
  return 0;
}
