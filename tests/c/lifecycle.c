/* Nested and repeated initialisation, running out of things, and cycles that must not leak. */
#include <dirent.h>
#include <malloc.h>

#include "check.h"

static long survivor;
static int slower = 1; /* a multi-node job runs fewer cycles, since they are slower */

struct usage { long files, mappings, threads, heap, shared; };

static struct usage usage(void) {
  struct usage now = {0, mappings_with(""), status_of("Threads"), 0, status_of("RssShmem")};
  DIR *files = opendir("/proc/self/fd");
  while (readdir(files)) now.files++;
  closedir(files);
  now.heap = mallinfo2().uordblks;
  return now;
}

static void does_not_leak(void (*cycle)(int), int cycles) {
  EACH(i, 20) cycle(i);
  struct usage before = usage();
  EACH(i, cycles / slower) cycle(i);
  struct usage after = usage();
  CHECK(after.files == before.files && after.mappings <= before.mappings + 2 && after.threads == before.threads);
  if (getenv("SYMHEAP_CHECK")) return; /* which holds on to freed blocks */
  /* The network's pool may have gained a few buffers of 64 KiB. */
  EACH(i, 4 * (slower > 1)) if (after.heap - before.heap > 60000) after.heap -= 64 << 10;
  CHECK(after.heap - before.heap < 8 * cycles && after.shared - before.shared < 512);
}

static void job(int i) {
  shmem_team_t team;
  shmem_init();
  long *data = shmem_calloc(1000, sizeof(long));
  CHECK(!shmem_team_split_strided(SHMEM_TEAM_WORLD, 0, 1, pes, NULL, 0, &team) && data[999] == 0);
  data[999] = i;
  shmem_atomic_inc(&survivor, next);
  shmem_sum_reduce(i % 2 || is_spread() ? team : SHMEM_TEAM_SHARED, data, data, 1000);
  CHECK(data[999] == i * pes);
  static long sync[SHMEM_SYNC_SIZE];
  EACH(k, i % 3) shmem_barrier(0, 0, pes, sync);
  shmem_finalize();
}

static void team_cycle(int i) {
  static int sum;
  shmem_team_t row, column;
  shmem_ctx_t ctx;
  CHECK(!shmem_team_split_2d(SHMEM_TEAM_WORLD, 1 + i % pes, NULL, 0, &row, NULL, 0, &column));
  CHECK(!shmem_team_create_ctx(row, 0, &ctx));
  sum = 1;
  shmem_sum_reduce(row, &sum, &sum, 1);
  CHECK(sum == shmem_team_n_pes(row));
  shmem_team_free(column, shmem_team_malloc(column, 1 + i));
  shmem_team_destroy(row), shmem_team_destroy(column);
}

/* Each PE makes a team with the next one, while the others are elsewhere. */
static void pairs(void) {
  static int got, own;
  shmem_team_t team;
  own = me;
  EACH(first, pes - 1) if (me == first || me == first + 1) {
    int members[] = {first + 1, first};
    CHECK(!shmemx_team_create(members, 2, &team) && shmem_team_my_pe(team) == (me == first));
    CHECK(!shmem_broadcast(team, &got, &own, 1, 0) && got == first + 1);
    shmem_team_destroy(team);
  }
}

static void running_out(void) {
  static shmem_ctx_t contexts[5000];
  shmem_team_t teams[1100];
  shmem_team_config_t config = {3}, found;
  int count = 0;
  while (!shmem_team_split_strided(SHMEM_TEAM_WORLD, 0, 1, pes, &config, SHMEM_TEAM_NUM_CONTEXTS, &teams[count])) count++;
  CHECK(count == 1008 && teams[count] == SHMEM_TEAM_INVALID);
  shmem_team_destroy(teams[9]);
  CHECK(!shmem_team_is_valid(teams[9]) && !shmem_team_split_strided(teams[0], 0, 1, pes, NULL, 0, &teams[9]));
  CHECK(!shmem_team_get_config(teams[0], SHMEM_TEAM_NUM_CONTEXTS, &found) && found.num_contexts == 3);
  EACH(i, count) CHECK(!shmem_sync(teams[i]));
  EACH(i, count) shmem_team_destroy(teams[i]);
  CHECK(shmem_team_split_strided(SHMEM_TEAM_WORLD, 0, 1, pes + 1, NULL, 0, teams) && teams[0] == SHMEM_TEAM_INVALID);

  for (count = 0; !shmem_ctx_create(0, &contexts[count]);) count++;
  CHECK(count == 4096 && contexts[count] == SHMEM_CTX_INVALID);
  EACH(i, count) shmem_ctx_destroy(contexts[i]);
  CHECK(!shmem_ctx_create(0, contexts));

  int *kept = shmem_malloc_with_hints(2 * sizeof(int), ~0L);
  kept[1] = me;
  CHECK(!shmem_malloc(400L << 30) && !shmem_malloc(SIZE_MAX) && !shmem_calloc(SIZE_MAX, SIZE_MAX) && !shmem_realloc(kept, 1L << 50));
  CHECK(!shmem_malloc(0) && !shmem_align(24, 8) && (uintptr_t)shmem_align(1 << 24, 8) % (1 << 24) == 0);
  kept = shmem_realloc(kept, 10 << 20);
  CHECK(shmem_g(kept + 1, next) == next && (kept = shmem_realloc(kept, 8))[1] == me && !shmem_realloc(kept, 0));
}

int main(int argc, char **argv) {
  int initialised, provided, queried;
  shmem_query_initialized(&initialised);
  CHECK(!initialised);
  start(argc, argv);
  CHECK(!shmem_init_thread(SHMEM_THREAD_FUNNELED, &provided));
  shmem_query_thread(&queried);
  char name[SHMEM_MAX_NAME_LEN];
  int major, minor;
  shmem_info_get_name(name), shmem_info_get_version(&major, &minor);
  CHECK(!strcmp(name, "symheap") && major == 1 && minor == 6);
  long *block = shmem_malloc(sizeof(long));
  shmem_p(block, me, next);
  shmem_finalize();
  shmem_query_initialized(&initialised);
  CHECK(initialised && *block == previous && provided == SHMEM_THREAD_MULTIPLE && queried == provided);
  CHECK(holds_under(10000));
  if (is_spread()) slower = 5;
  pairs();
  running_out();
  does_not_leak(team_cycle, 3000);
  shmem_finalize();
  shmem_query_initialized(&initialised);
  CHECK(!initialised);
  does_not_leak(job, 2000);
  CHECK(survivor == 20 + 2000 / slower);
}
