/* Stream-ordered calls. On a GPU they are also captured in a graph, which is replayed with new
   input between eager calls, and the local side of a transfer is the driver's own memory. */
#include <dlfcn.h>

#include "check.h"

#define N 3000
static void *driver;
static shmemx_stream_t stream;
static int *input, *ring, *sums, *scan, *all, *parts, *copy;
static uint64_t *arrived, passed[2];

/* Calls the driver, whose functions here take up to four words. */
#define CUDA(name, ...) cuda(name, (size_t[4]){__VA_ARGS__})
static void cuda(const char *name, size_t *with) {
  int status = ((int (*)(size_t, size_t, size_t, size_t))dlsym(driver, name))(with[0], with[1], with[2], with[3]);
  if (status) fprintf(stderr, "%s: %d\n", name, status), exit(1);
}

static void enqueue(void) {
  shmemx_put_signal_on_stream(ring, input, N, arrived, 1, SHMEM_SIGNAL_SET, next, stream);
  shmemx_signal_wait_until_on_stream(arrived, SHMEM_CMP_EQ, 1, stream);
  shmemx_signal_op_on_stream(arrived, 0, SHMEM_SIGNAL_SET, me, stream);
  shmemx_signal_op_on_stream(arrived + 1, 2, SHMEM_SIGNAL_ADD, 0, stream);
  shmemx_put_on_stream(passed + 1, passed, 1, next, stream);
  shmemx_sum_reduce_on_stream(SHMEM_TEAM_WORLD, sums, ring, N, stream);
  shmemx_sum_inscan_on_stream(SHMEM_TEAM_WORLD, scan, input, N, stream);
  shmemx_collect_on_stream(SHMEM_TEAM_WORLD, all, input, me + 1, stream);
  shmemx_alltoalls_on_stream(SHMEM_TEAM_WORLD, parts, input, 1, 2, 5, stream);
  shmemx_broadcast_on_stream(SHMEM_TEAM_WORLD, ring, scan, N, pes - 1, stream);
  shmemx_sync_all_on_stream(stream);
  shmemx_getmem_on_stream(copy, ring, N * sizeof(int), next, stream);
  shmemx_quiet_on_stream(stream);
  shmemx_barrier_all_on_stream(stream);
}

int main(int argc, char **argv) {
  start(argc, argv);
  shmem_free(shmem_space_malloc(SHMEM_SPACE_DEVICE, 1));
  input = NEW(int, N), ring = NEW(int, N), sums = NEW(int, N), scan = NEW(int, N), all = NEW(int, N), parts = NEW(int, N);
  copy = NEW(int, N), arrived = NEW(uint64_t, 2);
  size_t graph, replay = 0;
  if ((driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD))) {
    CUDA("cuMemAlloc_v2", (size_t)&copy, N * sizeof(int));
    CUDA("cuStreamCreate", (size_t)&stream, 1);
    CUDA("cuStreamBeginCapture_v2", (size_t)stream, 0);
    enqueue();
    CUDA("cuStreamEndCapture", (size_t)stream, (size_t)&graph);
    CUDA("cuGraphInstantiateWithFlags", (size_t)&replay, graph, 0);
  }
  int rounds = 30;
  EACH(round, rounds) {
#define FROM(k, i) (1000 * (k) + 7 * round + (i))
    int own[N], seen[N], at = 0;
    EACH(i, N) own[i] = FROM(me, i);
    STORE(input, own);
    passed[0] = FROM(me, 0);
    shmem_barrier_all();
    if (replay && round % 3) CUDA("cuGraphLaunch", replay, (size_t)stream);
    else enqueue();
    if (driver) CUDA("cuStreamSynchronize", (size_t)stream);
    CHECK(passed[1] == (uint64_t)FROM(previous, 0));
    LOAD(seen, sums);
    EACH(i, N) CHECK(seen[i] == (FROM(0, i) + FROM(pes - 1, i)) * pes / 2);
    shmem_put(scan, copy, N, me);
    LOAD(own, scan);
    CHECK(!memcmp(own, seen, sizeof own));
    LOAD(seen, all);
    EACH(k, pes) EACH(i, k + 1) CHECK(seen[at++] == FROM(k, i));
    LOAD(seen, parts);
    EACH(i, 5 * pes) CHECK(seen[i] == FROM(i / 5, 2 * (5 * me + i % 5)));
  }
  CHECK(shmem_g(arrived + 1, 0) == 2u * rounds * pes);
  shmem_finalize();
}
