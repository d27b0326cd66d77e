// NCCL for ranks on one host. As with the real one, a call returns at once, and the device stays
// busy until the other ranks have made theirs.
//
// Only small gathers move data, since ranks decide things by them. If NULL_GPU_NCCL_LOG names a
// folder, each rank lists its calls in a file there, one JSON object to a line.
#define _GNU_SOURCE
#include <fcntl.h>
#include <nccl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "null_gpu.h"

// Ranks may pose as two nodes, by using each device twice.
#define MAX_RANKS (2 * MAX_GPUS)
#define LARGEST_GATHER_BYTES 1024
#define POLL_MICROSECONDS 500
#define NO_PEER (-1)

// What the ranks of a communicator share. Each writes only its own entries.
typedef struct {
  atomic_int joined;
  // How many calls each rank has made. Transfers are counted by [sender][receiver].
  atomic_long collectives[MAX_RANKS];
  atomic_long sends[MAX_RANKS][MAX_RANKS];
  atomic_long receives[MAX_RANKS][MAX_RANKS];
  // Gathers use the two halves in turn, since one rank may start the next while others still read.
  char parts[2][MAX_RANKS][LARGEST_GATHER_BYTES];
} Shared;

struct ncclComm {
  ncclUniqueId id;
  int size;
  int rank;
  long small_gathers;
  Shared *shared;
  struct ncclComm *next;
};

// A list of all that this process has made.
static _Atomic(ncclComm_t) communicators;

static void log_call(const char *call, ncclComm_t comm, size_t count, ncclDataType_t type, int peer) {
  const char *folder = getenv("NULL_GPU_NCCL_LOG");
  if (folder == NULL) return;
  char path[4096];
  snprintf(path, sizeof path, "%s/%s.jsonl", folder, getenv("RANK"));
  FILE *log = fopen(path, "a");
  fprintf(log,
          "{\"call\": \"%s\", \"communicator\": \"%s\", \"size\": %d, \"rank\": %d, "
          "\"peer\": %d, \"count\": %zu, \"dtype\": %d}\n",
          call, comm->id.internal, comm->size, comm->rank, peer, count, type);
  fclose(log);
}

static bool has_pending_collective(ncclComm_t comm) {
  atomic_long *made = comm->shared->collectives;
  for (int peer = 0; peer < comm->size; peer++)
    if (made[peer] < made[comm->rank]) return true;
  return false;
}

static bool has_pending_transfer(ncclComm_t comm) {
  Shared *shared = comm->shared;
  int own = comm->rank;
  for (int peer = 0; peer < comm->size; peer++) {
    if (shared->sends[peer][own] < shared->receives[peer][own]) return true;
    if (shared->receives[own][peer] < shared->sends[own][peer]) return true;
  }
  return false;
}

bool nccl_is_pending(void) {
  for (ncclComm_t comm = communicators; comm; comm = comm->next)
    if (has_pending_collective(comm) || has_pending_transfer(comm)) return true;
  return false;
}

// ---- Communicators ----

// The id is the name of the memory that the ranks share.
ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  snprintf(id->internal, sizeof id->internal, "/null-gpu-%d-%ld-%ld", getpid(), now.tv_sec,
           now.tv_nsec);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *made, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t *config) {
  if (size > MAX_RANKS) return ncclInvalidArgument;
  int file = shm_open(id.internal, O_RDWR | O_CREAT, 0600);
  if (file < 0 || ftruncate(file, sizeof(Shared))) return ncclSystemError;
  Shared *shared = mmap(NULL, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  if (++shared->joined == size) shm_unlink(id.internal);

  ncclComm_t comm = malloc(sizeof *comm);
  *comm = (struct ncclComm){
      .id = id, .size = size, .rank = rank, .shared = shared, .next = communicators};
  communicators = *made = comm;
  log_call("init", comm, 0, ncclChar, NO_PEER);
  return ncclSuccess;
}

// For several GPUs in one process, as under nn.DataParallel.
ncclResult_t ncclCommInitAll(ncclComm_t *made, int size, const int *devices) {
  ncclUniqueId id;
  ncclResult_t result = ncclGetUniqueId(&id);
  for (int rank = 0; rank < size && result == ncclSuccess; rank++)
    result = ncclCommInitRankConfig(&made[rank], size, id, rank, NULL);
  return result;
}

ncclResult_t ncclCommCount(const ncclComm_t comm, int *size) {
  *size = comm->size;
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(const ncclComm_t comm, int *rank) {
  *rank = comm->rank;
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *error) {
  *error = ncclSuccess;
  return ncclSuccess;
}

// ---- Collectives and transfers ----

static ncclResult_t collective(const char *call, ncclComm_t comm, size_t count, ncclDataType_t type) {
  log_call(call, comm, count, type, NO_PEER);
  comm->shared->collectives[comm->rank]++;
  return ncclSuccess;
}

static size_t bytes_of(ncclDataType_t type) {
  switch (type) {
    case ncclInt64: case ncclUint64: case ncclFloat64: return 8;
    case ncclInt32: case ncclUint32: case ncclFloat32: return 4;
    case ncclFloat16: case ncclBfloat16: return 2;
    default: return 1;
  }
}

// Unlike the other calls, a small gather holds the host until it has every rank's part.
ncclResult_t ncclAllGather(const void *from, void *to, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  size_t bytes = count * bytes_of(type);
  if (bytes > LARGEST_GATHER_BYTES) return collective("all_gather", comm, count, type);
  int half = comm->small_gathers++ % 2;
  memcpy(comm->shared->parts[half][comm->rank], from, bytes);
  collective("all_gather", comm, count, type);
  while (has_pending_collective(comm)) usleep(POLL_MICROSECONDS);
  for (int rank = 0; rank < comm->size; rank++)
    memcpy((char *)to + rank * bytes, comm->shared->parts[half][rank], bytes);
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void *from, void *to, size_t count, ncclDataType_t type,
                           ncclRedOp_t operation, ncclComm_t comm, cudaStream_t stream) {
  return collective("all_reduce", comm, count, type);
}

ncclResult_t ncclReduceScatter(const void *from, void *to, size_t count, ncclDataType_t type,
                               ncclRedOp_t operation, ncclComm_t comm, cudaStream_t stream) {
  return collective("reduce_scatter", comm, count, type);
}

ncclResult_t ncclAlltoAll(const void *from, void *to, size_t count, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t stream) {
  return collective("all_to_all", comm, count, type);
}

ncclResult_t ncclBcast(void *buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return collective("broadcast", comm, count, type);
}

ncclResult_t ncclSend(const void *from, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  log_call("send", comm, count, type, peer);
  comm->shared->sends[comm->rank][peer]++;
  return ncclSuccess;
}

ncclResult_t ncclRecv(void *to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  log_call("receive", comm, count, type, peer);
  comm->shared->receives[peer][comm->rank]++;
  return ncclSuccess;
}
