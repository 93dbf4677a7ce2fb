/* A test double for the CUDA runtime, driver and cuBLAS. Preloaded, it lets a CUDA build of PyTorch run with no GPU.
 * This header has what its files share. */
#pragma once
#define _GNU_SOURCE
#include <cuda_runtime_api.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

// clang-format off
#define COUNTERS(_) \
  _(launches) _(blas_calls) _(memsets) _(launches_without_values) _(device_syncs) _(stream_syncs) _(event_syncs) \
  _(event_records) _(event_queries) _(stream_waits) _(h2d_pinned) _(h2d_pinned_bytes) _(h2d_pageable) \
  _(h2d_pageable_bytes) _(d2h_pinned) _(d2h_pinned_bytes) _(d2h_pageable) _(d2h_pageable_bytes) _(d2d) _(d2d_bytes) \
  _(partly_pinned_copies) _(triton_launches) _(mallocs) _(failed_mallocs) _(frees) _(host_allocs) _(host_registers) \
  _(host_registered_bytes) _(failed_host_registers) _(host_unregisters) _(mem_get_infos) _(nccl_communicators) \
  _(nccl_connections) _(nccl_calls)
// clang-format on
#define FIELD(name) int64_t name;

typedef struct {
  COUNTERS(FIELD)
} Counters;

#define COUNT(name, n) __atomic_add_fetch(&standin_counters.name, n, __ATOMIC_RELAXED)

/* Python reads and sets these. */
extern Counters standin_counters;
extern int64_t standin_capacity, standin_used, standin_pin_limit, standin_pinned, standin_values, standin_late;
extern int64_t standin_touched; /* the cards on which a context has been made, as bits */
void* standin_bytes(const void* p);

#pragma GCC visibility push(hidden)
extern int major, minor;
extern pthread_mutex_t lock;
extern __thread cudaError_t last_error;
extern __thread int muted;    /* inside an op whose values come from its CPU kernel */
extern __thread int64_t work; /* what this thread has launched */

static inline void unlock(int* unused) { pthread_mutex_unlock(&lock); }

#define LOCKED int held __attribute__((cleanup(unlock))) = pthread_mutex_lock(&lock)

static inline cudaError_t fail(cudaError_t error) { return last_error = error; }

int64_t setting(const char* name, int64_t otherwise);
int touch(void); /* makes a context on this thread's card, as nearly any call does, and gives that card's index */
int on_device(const void* p);

typedef struct Stream Stream;

typedef struct Job {
  struct Job* next;
  void* to;
  const void* from;
  size_t size;
  Stream* other;
  int64_t until;
  const int* ended; /* another thread sets it, and the stream stands still until then */
  void* frees;
} Job;

Stream* stream_of(cudaStream_t s);
void enqueue(Stream* s, Job job);
void move(void* to, const void* from, size_t n);
int64_t issued(Stream* s);
void reach(Stream* s, int64_t until);
void finish(Stream* s);
void finish_all(void);
void launch(const char* name, void* stream);
#pragma GCC visibility pop

/* The driver's calls behind expandable segments, which PyTorch looks up by name. */
int cuMemGetAllocationGranularity(size_t* size);
int cuMemAddressReserve(char** p, size_t n);
int cuMemAddressFree(char* p);
int cuMemCreate(size_t* handle, size_t n);
int cuMemRelease(size_t handle);
int cuMemMap(char* p, size_t n);
int cuMemUnmap(char* p, size_t n);
