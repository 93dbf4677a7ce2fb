/* Streams and events. A stream is a queue of copies and waits that runs when something needs its end,
 * so an asynchronous copy happens as late as CUDA's ordering allows. */
#include "standin.h"

struct Stream {
  Job *first, *last;
  int64_t issued, done;
  int priority;
};

typedef struct {
  Stream* stream;
  int64_t until;
  int asked;
  double ms;
} Event;

static Stream streams[1024];
static int stream_count = 1;

Stream* stream_of(cudaStream_t s) { return touch(), (uintptr_t)s <= 2 ? streams : (Stream*)s; }

void move(void* to, const void* from, size_t n) {
  if (standin_values || n <= 4096) memmove(standin_bytes(to), standin_bytes(from), n);
}

/* Lets the other threads have the lock for a moment, however many times this one has taken it. */
static void pause_unlocked(void) {
  int times = 0;
  while (!pthread_mutex_unlock(&lock)) times++;
  usleep(100);
  while (times--) pthread_mutex_lock(&lock);
}

/* False if it has come to a call of NCCL's that has not ended. */
static int advance(Stream* s, int64_t until) {
  while (s->done < until) {
    Job* job = s->first;
    if (job->other ? !advance(job->other, job->until) : job->ended && !__atomic_load_n(job->ended, __ATOMIC_ACQUIRE))
      return 0;
    if (job->size) move(job->to, job->from, job->size);
    s->first = job->next, s->done++;
    free(job->frees), free(job);
  }
  return 1;
}

void reach(Stream* s, int64_t until) {
  LOCKED;
  while (!advance(s, until)) pause_unlocked();
}

int64_t issued(Stream* s) { return s->issued; }

void finish(Stream* s) {
  LOCKED;
  reach(s, s->issued);
}

void finish_all(void) {
  for (int i = 0; i < stream_count; i++) finish(streams + i);
}

void enqueue(Stream* s, Job job) {
  Job* copy = memcpy(malloc(sizeof job), &job, sizeof job);
  if (s->first)
    s->last->next = copy;
  else
    s->first = copy;
  s->last = copy, s->issued++;
  if (!standin_late) advance(s, s->issued);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* s, unsigned flags, int priority) {
  LOCKED;
  if (stream_count == 1024) return fail(cudaErrorMemoryAllocation);
  streams[stream_count].priority = priority;
  *s = (cudaStream_t)(streams + stream_count++);
  return 0;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* s, unsigned flags) {
  return cudaStreamCreateWithPriority(s, flags, 0);
}

cudaError_t cudaStreamCreate(cudaStream_t* s) { return cudaStreamCreateWithPriority(s, 0, 0); }

cudaError_t cudaStreamDestroy(cudaStream_t s) { return 0; }

cudaError_t cudaStreamGetPriority(cudaStream_t s, int* priority) {
  *priority = stream_of(s)->priority;
  return 0;
}

cudaError_t cudaStreamQuery(cudaStream_t s) {
  LOCKED;
  return advance(stream_of(s), stream_of(s)->issued) ? 0 : cudaErrorNotReady;
}

cudaError_t cudaStreamSynchronize(cudaStream_t s) {
  COUNT(stream_syncs, 1);
  finish(stream_of(s));
  return 0;
}

cudaError_t cudaDeviceSynchronize(void) {
  COUNT(device_syncs, 1), touch();
  finish_all();
  return 0;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0, *greatest = -5;
  return 0;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t s, enum cudaStreamCaptureStatus* status) {
  *status = 0;
  return 0;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode* mode) { return 0; }

int not_capturing(void* s, int* status) __asm__("cudaStreamGetCaptureInfo");

int not_capturing(void* s, int* status) {
  *status = 0;
  return 0;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* e, unsigned flags) {
  touch(), *e = calloc(1, sizeof(Event));
  return 0;
}

cudaError_t cudaEventCreate(cudaEvent_t* e) { return cudaEventCreateWithFlags(e, 0); }

cudaError_t cudaEventDestroy(cudaEvent_t e) {
  free(e);
  return 0;
}

cudaError_t cudaEventRecord(cudaEvent_t e, cudaStream_t s) {
  LOCKED;
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  COUNT(event_records, 1);
  *(Event*)e = (Event){stream_of(s), stream_of(s)->issued, 0, now.tv_sec * 1e3 + now.tv_nsec / 1e6};
  return 0;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t e, cudaStream_t s, unsigned flags) { return cudaEventRecord(e, s); }

static int pending(Event* e) { return e->stream && e->stream->done < e->until; }

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  LOCKED;
  Event* e = (Event*)event;
  COUNT(event_syncs, 1), touch();
  if (pending(e)) reach(e->stream, e->until);
  return 0;
}

cudaError_t cudaEventQuery(cudaEvent_t event) { /* not ready twice, so that both answers are seen and polling ends */
  LOCKED;
  Event* e = (Event*)event;
  COUNT(event_queries, 1), touch();
  return pending(e) && (e->asked++ < 2 || !advance(e->stream, e->until)) ? cudaErrorNotReady : 0;
}

cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t a, cudaEvent_t b) {
  LOCKED;
  if (pending((Event*)a) || pending((Event*)b)) return fail(cudaErrorNotReady);
  *ms = ((Event*)b)->ms - ((Event*)a)->ms;
  return 0;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t s, cudaEvent_t event, unsigned flags) {
  LOCKED;
  Event* e = (Event*)event;
  COUNT(stream_waits, 1);
  if (pending(e) && e->stream != stream_of(s)) enqueue(stream_of(s), (Job){.other = e->stream, .until = e->until});
  return 0;
}
