/* NCCL between the processes of one machine, under PyTorch's own ProcessGroupNCCL.
 *
 * It keeps the rules that gloo forgives. A communicator runs its calls one after another, each once its stream has
 * reached it. A send does not end until its receive runs, unless the two are in one group. A call returns at once, and
 * its results appear only when something waits for its stream. With a peer gone, a call hangs until it is aborted. */
#include "standin.h"
// After it, since it asks for GNU's extensions.
#include <sys/socket.h>
#include <sys/un.h>

enum { SUCCESS, INVALID_ARGUMENT = 4, INVALID_USAGE };
enum { SUM, PRODUCT, MAX, MIN, MEAN, NO_REDUCTION };
enum { MAX_RANKS = 64, MAX_PARTS = 1024, COMMUNICATOR_BYTES = 32 << 20, PAIR_BYTES = 4 << 20 };
static const int SIZES[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};

typedef struct {
  char text[128];
} Id;

typedef struct {
  int peer, sends;
  char* data;
  size_t size;
} Message;

typedef struct { /* what is copied to the device at the end, after `terms` of that size have been reduced */
  char *to, *terms;
  size_t count;
  int type, reduction;
} Result;

typedef struct Call {
  struct Call* next;
  struct Communicator* on;
  Stream* stream;
  int64_t after;
  int messages, results, ended;
  Message message[MAX_PARTS];
  Result result[MAX_PARTS];
} Call;

typedef struct Communicator {
  Id id;
  int rank, size, card, splits, aborted, error;
  int sockets[2][MAX_RANKS], connected[2][MAX_RANKS]; /* for receiving, and for sending */
  Call *first, *last, *open;
  pthread_mutex_t lock;
  pthread_cond_t changed;
} Communicator;

static __thread int depth, grouped;
static __thread Communicator* group[MAX_RANKS];

static int pass(int socket, void* data, size_t n, int sends) {
  for (ssize_t done; n; n -= done, data = (char*)data + done)
    if ((done = sends ? send(socket, data, n, MSG_NOSIGNAL) : recv(socket, data, n, 0)) <= 0) return 0;
  return 1;
}

typedef struct {
  Call* call;
  int peer, sends;
} Lane;

/* The messages that one call has for one peer in one direction. A receiver first says how much it expects. */
static void* run_lane(void* given) {
  Lane* lane = given;
  Communicator* c = lane->call->on;
  int socket = c->sockets[lane->sends][lane->peer];
  for (Message* m = lane->call->message; m < lane->call->message + lane->call->messages; m++) {
    size_t size = m->size;
    if (m->peer != lane->peer || m->sends != lane->sends) continue;
    int went = pass(socket, &size, sizeof size, !m->sends);
    if (went && size != m->size) c->error = INVALID_USAGE;
    if (!went || size != m->size || !pass(socket, m->data, size, m->sends))
      while (!__atomic_load_n(&c->aborted, __ATOMIC_ACQUIRE)) usleep(10000);
  }
  return 0;
}

#define TYPES(_) _(0, int8_t) _(1, uint8_t) _(2, int32_t) _(3, uint32_t) _(4, int64_t) _(5, uint64_t) _(6, _Float16) \
  _(7, float) _(8, double)

static long double load(const char* data, size_t i, int type) {
#define LOAD(number, kind) \
  if (type == number) return ((kind*)data)[i];
  TYPES(LOAD)
  uint32_t bits = (uint32_t)((uint16_t*)data)[i] << 16;
  float bfloat16;
  return memcpy(&bfloat16, &bits, 4), bfloat16;
}

static void store(char* data, size_t i, int type, long double value) {
#define STORE(number, kind) \
  if (type == number) ((kind*)data)[i] = value;
  TYPES(STORE)
  float wide = value;
  uint32_t bits;
  memcpy(&bits, &wide, 4);
  if (type == 9) ((uint16_t*)data)[i] = wide != wide ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

static void reduce(Result* r, int terms) {
  for (size_t i = 0; i < r->count; i++) {
    long double total = load(r->terms, i, r->type);
    for (int t = 1; t < terms; t++) {
      long double term = load(r->terms, t * r->count + i, r->type);
      int replaces = r->reduction == MAX ? term > total : term < total;
      total = r->reduction == PRODUCT ? total * term : r->reduction % MEAN == SUM ? total + term : replaces ? term : total;
    }
    store(r->terms, i, r->type, r->reduction == MEAN ? total / terms : total);
  }
}

static void* serve(void* given) {
  for (Communicator* c = given;;) {
    pthread_mutex_lock(&c->lock);
    while (!c->first) pthread_cond_wait(&c->changed, &c->lock);
    Call* call = c->first;
    c->first = call->next;
    pthread_mutex_unlock(&c->lock);
    reach(call->stream, call->after);
    Lane lanes[2 * MAX_RANKS];
    pthread_t threads[2 * MAX_RANKS];
    for (int i = 0; i < 2 * c->size; i++)
      lanes[i] = (Lane){call, i / 2, i % 2}, pthread_create(threads + i, 0, run_lane, lanes + i);
    for (int i = 0; i < 2 * c->size; i++) pthread_join(threads[i], 0);
    for (Result* r = call->result; r < call->result + call->results; r++)
      if (r->reduction != NO_REDUCTION) reduce(r, c->size);
    __atomic_store_n(&call->ended, 1, __ATOMIC_RELEASE);
  }
}

int ncclGroupStart(void) { return depth++, SUCCESS; }

int ncclGroupEnd(void) {
  if (--depth) return SUCCESS;
  LOCKED;
  for (int i = 0; i < grouped; i++) {
    Communicator* c = group[i];
    Call* call = c->open;
    COUNT(nccl_calls, 1);
    c->open = 0, call->after = issued(call->stream);
    pthread_mutex_lock(&c->lock);
    *(c->first ? &c->last->next : &c->first) = call, c->last = call;
    pthread_cond_signal(&c->changed);
    pthread_mutex_unlock(&c->lock);
    enqueue(call->stream, (Job){.ended = &call->ended});
    for (Result* r = call->result; r < call->result + call->results; r++)
      enqueue(call->stream, (Job){.to = r->to, .from = r->terms, .size = r->count * SIZES[r->type], .frees = r->terms});
    enqueue(call->stream, (Job){.frees = call});
  }
  return grouped = 0, SUCCESS;
}

static Call* begin(Communicator* c, cudaStream_t stream) {
  ncclGroupStart();
  if (!c->open) group[grouped++] = c, c->open = calloc(1, sizeof(Call));
  return c->open->on = c, c->open->stream = stream_of(stream), c->open;
}

static int end(const void* given, const void* made) {
  ncclGroupEnd();
  return (given && !on_device(given)) || (made && !on_device(made)) ? INVALID_ARGUMENT : SUCCESS;
}

static void add_send(Call* call, int peer, const void* data, size_t size) {
  call->message[call->messages++] = (Message){peer, 1, standin_bytes(data), size};
}

/* From one peer, or with a reduction from all. What never arrives is NaNs. */
static void add_receive(Call* call, int peer, void* to, size_t count, int type, int reduction) {
  size_t size = count * SIZES[type], terms = reduction == NO_REDUCTION ? 1 : call->on->size;
  char* data = memset(malloc(size * terms + 1), 0xFF, size * terms);
  call->result[call->results++] = (Result){to, data, count, type, reduction};
  for (size_t t = 0; t < terms; t++)
    call->message[call->messages++] = (Message){reduction == NO_REDUCTION ? peer : t, 0, data + t * size, size};
}

/* NCCL takes the buffers between two processes when they first send to each other. */
static void connect_pair(Communicator* c, int peer, int sends) {
  if (peer != c->rank && !c->connected[sends][peer]++) COUNT(nccl_connections, 1), standin_used += PAIR_BYTES;
}

int ncclSend(const void* data, size_t n, int type, int peer, Communicator* c, cudaStream_t s) {
  connect_pair(c, peer, 1), add_send(begin(c, s), peer, data, n * SIZES[type]);
  return end(data, 0);
}

int ncclRecv(void* to, size_t n, int type, int peer, Communicator* c, cudaStream_t s) {
  connect_pair(c, peer, 0), add_receive(begin(c, s), peer, to, n, type, NO_REDUCTION);
  return end(0, to);
}

int ncclAlltoAll(const char* data, char* to, size_t n, int type, Communicator* c, cudaStream_t s) {
  ncclGroupStart();
  for (size_t i = 0, size = n * SIZES[type]; i < c->size; i++)
    ncclSend(data + i * size, n, type, i, c, s), ncclRecv(to + i * size, n, type, i, c, s);
  return end(data, to);
}

int ncclAllReduce(const void* data, void* to, size_t n, int type, int reduction, Communicator* c, cudaStream_t s) {
  Call* call = begin(c, s);
  for (int i = 0; i < c->size; i++) add_send(call, i, data, n * SIZES[type]);
  add_receive(call, 0, to, n, type, reduction);
  return end(data, to);
}

int ncclReduce(const void* data, void* to, size_t n, int type, int reduction, int root, Communicator* c, cudaStream_t s) {
  Call* call = begin(c, s);
  add_send(call, root, data, n * SIZES[type]);
  if (c->rank == root) add_receive(call, 0, to, n, type, reduction);
  return end(data, 0);
}

int ncclReduceScatter(const char* data, void* to, size_t n, int type, int reduction, Communicator* c, cudaStream_t s) {
  Call* call = begin(c, s);
  for (int i = 0; i < c->size; i++) add_send(call, i, data + i * n * SIZES[type], n * SIZES[type]);
  add_receive(call, 0, to, n, type, reduction);
  return end(data, to);
}

int ncclAllGather(const void* data, char* to, size_t n, int type, Communicator* c, cudaStream_t s) {
  Call* call = begin(c, s);
  for (size_t i = 0, size = n * SIZES[type]; i < c->size; i++)
    add_send(call, i, data, size), add_receive(call, i, to + i * size, n, type, NO_REDUCTION);
  return end(data, to);
}

int ncclBroadcast(const void* data, void* to, size_t n, int type, int root, Communicator* c, cudaStream_t s) {
  Call* call = begin(c, s);
  for (int i = 0; i < c->size && c->rank == root; i++) add_send(call, i, data, n * SIZES[type]);
  add_receive(call, root, to, n, type, NO_REDUCTION);
  return end(0, to);
}

int ncclBcast(void* data, size_t n, int type, int root, Communicator* c, cudaStream_t s) {
  return ncclBroadcast(data, data, n, type, root, c, s);
}

int ncclGetUniqueId(Id* id) {
  static int made;
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return *id = (Id){0}, sprintf(id->text, "standin %x %lx %x", getpid(), now.tv_nsec, made++), SUCCESS;
}

static struct sockaddr_un address_of(Id* id, int rank) {
  struct sockaddr_un address = {AF_UNIX};
  return snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "%.96s %d", id->text, rank), address;
}

/* It returns once every process has called it. Two of them may not have the same card. */
int ncclCommInitRank(Communicator** made, int size, Id id, int rank) {
  Communicator* c = *made = calloc(1, sizeof *c);
  *c = (Communicator){id, rank, size, touch(), .lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};
  struct sockaddr_un own = address_of(&id, rank);
  int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), hello[2] = {rank, c->card}, shared = 0;
  bind(listener, (struct sockaddr*)&own, sizeof own), listen(listener, MAX_RANKS);
  for (int peer = 0; peer < size; peer++) {
    struct sockaddr_un other = address_of(&id, peer);
    int out = c->sockets[1][peer] = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    while (connect(out, (struct sockaddr*)&other, sizeof other)) usleep(2000);
    pass(out, hello, sizeof hello, 1);
  }
  for (int i = 0; i < size; i++) {
    int in = accept4(listener, 0, 0, SOCK_CLOEXEC);
    pass(in, hello, sizeof hello, 0);
    c->sockets[0][hello[0]] = in, shared |= hello[0] != rank && hello[1] == c->card;
  }
  close(listener);
  pthread_t thread;
  pthread_create(&thread, 0, serve, c), pthread_detach(thread);
  COUNT(nccl_communicators, 1), standin_used += COMMUNICATOR_BYTES;
  return shared ? INVALID_USAGE : SUCCESS;
}

int ncclCommInitRankConfig(Communicator** made, int size, Id id, int rank, void* config) {
  return ncclCommInitRank(made, size, id, rank);
}

/* The parent has no call under way. */
int ncclCommSplit(Communicator* c, int color, int key, Communicator** made, void* config) {
  int own[2] = {color, key}, other[2], size = 0, rank = 0;
  for (int peer = 0; peer < c->size; peer++) pass(c->sockets[1][peer], own, sizeof own, 1);
  for (int peer = 0; peer < c->size; peer++) {
    pass(c->sockets[0][peer], other, sizeof other, 0);
    size += other[0] == color, rank += other[0] == color && (other[1] < key || (other[1] == key && peer < c->rank));
  }
  Id id;
  snprintf(id.text, sizeof id.text, "%.64s %x %x", c->id.text, c->splits++, color);
  return color < 0 ? (*made = 0, SUCCESS) : ncclCommInitRank(made, size, id, rank);
}

int ncclCommAbort(Communicator* c) {
  if (!c) return SUCCESS;
  __atomic_store_n(&c->aborted, 1, __ATOMIC_RELEASE);
  for (int i = 0; i < 2 * c->size; i++) shutdown(c->sockets[i % 2][i / 2], SHUT_RDWR);
  return SUCCESS;
}

int ncclCommDestroy(Communicator* c) { return finish_all(), ncclCommAbort(c); }

int ncclCommFinalize(Communicator* c) { return finish_all(), SUCCESS; }

int ncclCommGetAsyncError(Communicator* c, int* error) { return *error = c->error, SUCCESS; }

int ncclCommCount(Communicator* c, int* size) { return *size = c->size, SUCCESS; }

int ncclCommUserRank(Communicator* c, int* rank) { return *rank = c->rank, SUCCESS; }

const char* ncclGetLastError(Communicator* c) { return "from the stand-in: two ranks share a card, or sizes differ"; }
