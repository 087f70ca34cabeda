/* Collectives that go wrong on one of two PEs. The argument names the case. */
#include <pthread.h>
#include <signal.h>
#include <unistd.h>

#include "check.h"

static long sources[2][4], sums[2][4], never;

static void *reduce(void *which) {
  long i = (long)which;
  sources[i][0] = i ? 1000 : 1;
  shmem_long_sum_reduce(SHMEM_TEAM_WORLD, sums[i], sources[i], 4);
  return NULL;
}

/* Each PE has a thread for each buffer, and the PEs run them in opposite orders. */
static void threads(void) {
  EACH(i, 2) {
    pthread_t thread;
    pthread_create(&thread, NULL, reduce, (void *)(long)(i ^ me));
    pthread_join(thread, NULL);
  }
  printf("the sums are %ld and %ld\n", sums[0][0], sums[1][0]);
}

static void synchronize(int number) {
  if (number == SIGALRM) shmem_sync_all();
}

/* PE 0's timer goes off while it is in a barrier. */
static void handler(void) {
  if (me == 1) shmem_wait_until(&never, SHMEM_CMP_NE, 0);
  signal(SIGALRM, synchronize);
  ualarm(300000, 0);
  shmem_barrier_all();
}

/* A call that returns its error does so on all members, so the team remains usable. */
static void statuses(void) {
  long *first = shmem_malloc(64);
  shmem_free(first);
  CHECK(shmem_align(me == 1 ? 24 : 64, 64) == NULL);
  /* The refused call has kept no memory. */
  long *second = shmem_malloc(64);
  CHECK(getenv("SYMHEAP_CHECK") || second == first);

  shmem_space_config_t config = {SHMEM_DEVICE_CPU, 1 << 20, me == 1};
  shmem_team_t team;
  CHECK(shmem_space_create(&config, &space, &team) != 0 && team == SHMEM_TEAM_INVALID);
  reduce((void *)1);
  CHECK(sums[1][0] == 2000);
}

int main(int argc, char **argv) {
  start(argc, argv);
  if (!strcmp(argv[1], "threads")) threads();
  if (!strcmp(argv[1], "handler")) handler();
  if (!strcmp(argv[1], "statuses")) statuses();
  shmem_finalize();
}
