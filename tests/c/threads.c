/* Eight threads of each PE in one-sided calls, collectives, splits and allocations at once. */
#include <pthread.h>

#include "check.h"

#define THREADS 8
#define ROUNDS 60
static shmem_team_t teams[THREADS];
static long *count, sync[THREADS][SHMEM_SYNC_SIZE], sums[THREADS], work[THREADS];

static void *run(void *argument) {
  long t = (long)argument;
  EACH(round, ROUNDS) {
    shmem_ctx_t ctx;
    shmem_team_t inner;
    int len = 1 + (round * 37 + t * 91) % 400;
    long own[len], seen[len];
    CHECK(!shmem_team_split_strided(teams[t], 0, 1, pes, NULL, 0, &inner) && !shmem_team_create_ctx(inner, SHMEM_CTX_PRIVATE, &ctx));
    long *data = shmem_team_malloc(inner, sizeof own);
    EACH(i, len) own[i] = 1000 * t + round + me;
    shmem_put_nbi(ctx, data, own, len, next);
    shmem_atomic_inc(ctx, count, round % pes);
    shmem_ctx_destroy(ctx);
    shmem_sync(inner);
    shmem_max_reduce(inner, data, data, len);
    LOAD(seen, data);
    EACH(i, len) CHECK(seen[i] == 1000 * t + round + pes - 1);
    shmem_team_free(inner, data);
    shmem_team_destroy(inner);
    sums[t] = t + round;
    shmem_long_sum_to_all(sums + t, sums + t, 1, 0, 0, pes, work + t, sync[t]);
    CHECK(sums[t] == (t + round) * pes);
  }
  return NULL;
}

int main(int argc, char **argv) {
  pthread_t threads[THREADS];
  int provided;
  CHECK(!shmem_init_thread(SHMEM_THREAD_MULTIPLE, &provided) && provided == SHMEM_THREAD_MULTIPLE);
  start(argc, argv);
  count = NEW(long, 1);
  shmem_team_t parent = space == SHMEM_SPACE_DEVICE ? SHMEM_TEAM_GPU : SHMEM_TEAM_WORLD;
  EACH(t, THREADS) CHECK(!shmem_team_split_strided(parent, 0, 1, pes, NULL, 0, &teams[t]));
  EACH(t, THREADS) CHECK(!pthread_create(&threads[t], NULL, run, (void *)(long)t));
  EACH(t, THREADS) pthread_join(threads[t], NULL);
  shmem_barrier_all();
  shmem_sum_reduce(SHMEM_TEAM_WORLD, count, count, 1);
  CHECK(shmem_g(count, me) == THREADS * ROUNDS * pes);
  shmem_finalize(), shmem_finalize();
}
