/* Ways for a job to end. The argument says what PE 1 does while the others wait in a barrier. */
#include <signal.h>
#include <unistd.h>

#include "check.h"

static long word, words[2], sync_array[SHMEM_SYNC_SIZE];
static volatile sig_atomic_t caught;

static void note(int number) { caught = number; }

#define WHEN(name) if (!strcmp(argv[1], name))

int main(int argc, char **argv) {
  mark();
  WHEN("before_init") shmem_barrier_all();
  start(argc, argv);
  long on_stack = 0, *block = shmem_malloc(16), *other = shmem_malloc(16);
  shmem_team_t team;
  shmem_ctx_t ctx;
  shmem_team_split_strided(SHMEM_TEAM_WORLD, 0, 1, pes, NULL, 0, &team);
  shmem_team_create_ctx(team, 0, &ctx);
  shmem_team_destroy(team);
  printf("PE %d began\n", me);

  /* A PE that leaves early keeps its memory for the others. */
  WHEN("implicit") {
    word = 5;
    shmem_barrier_all();
    if (me == 1) exit(0);
    usleep(50000);
    return shmem_g(&word, 1) != 5;
  }
  WHEN("handler") {
    signal(SIGUSR1, note), signal(SIGTERM, note);
    shmem_barrier_all();
    if (me == 0) kill(getppid(), SIGUSR1);
    while (caught != SIGUSR1) usleep(1000);
    shmem_barrier_all();
    if (me == 0) kill(getppid(), SIGTERM);
    while (caught != SIGTERM) usleep(1000);
    printf("PE %d saved its work\n", me);
    return 0;
  }
  WHEN("sizes") shmem_malloc(me == 1 ? 24 : 16);
  WHEN("calloc") me == 1 ? shmem_calloc(16, 1) : shmem_malloc(16), shmem_malloc(16);
  WHEN("blocks") shmem_free(me == 1 ? other : block);
  WHEN("counts") shmem_sum_reduce(SHMEM_TEAM_WORLD, words, words, 1 + (me == 1));
  WHEN("types") me == 1 ? shmem_ulong_sum_reduce(SHMEM_TEAM_WORLD, (unsigned long *)words, (unsigned long *)words, 1) : shmem_sum_reduce(SHMEM_TEAM_WORLD, words, words, 1);
  WHEN("operators") me == 1 ? shmem_max_reduce(SHMEM_TEAM_WORLD, words, words, 1) : shmem_sum_reduce(SHMEM_TEAM_WORLD, words, words, 1);
  WHEN("splits") if (shmem_team_split_strided(SHMEM_TEAM_WORLD, 0, 1, 2 + (me == 1), NULL, 0, &team)) return 1;
  long *page = NULL, *stale = NULL;
  if (!strncmp(argv[1], "check:", 6)) {
    stale = shmem_malloc(4096);
    shmem_free(stale);
    page = shmem_malloc(4096), shmem_malloc(4096);
  }
  WHEN("check:collective") shmem_fcollect(SHMEM_TEAM_WORLD, block, words, 1);
  WHEN("check:moved") shmem_realloc(block, 12), shmem_g(block, 0);
  WHEN("roots") shmem_broadcast(SHMEM_TEAM_WORLD, words, words, 1, me == 1);
  shmem_barrier_all();
  if (me == 2) WHEN("exit_zero") for (;;) sleep(1);
  if (me == 1) {
    WHEN("exit_zero") shmem_global_exit(0);
    WHEN("exit_seven") shmem_global_exit(7);
    WHEN("status") return 9;
    WHEN("returns") return 0;
    WHEN("pe") shmem_p(&word, 1, pes);
    WHEN("negative_pe") shmem_atomic_inc(&word, -1);
    WHEN("address") shmem_put(&on_stack, &word, 1, 0);
    WHEN("past_the_end") shmem_getmem(block, &word, 1L << 40, 0);
    WHEN("misaligned") shmem_atomic_inc((long *)((char *)words + 4), 0);
    WHEN("comparison") shmem_wait_until(&word, 17, 0);
    WHEN("signal") shmem_putmem_signal(block, other, 8, (uint64_t *)&word, 1, 3, 0);
    WHEN("team") shmem_sync(team);
    WHEN("invalid_team") shmem_sync(SHMEM_TEAM_INVALID);
    WHEN("context") shmem_p(ctx, &word, 1, 0);
    WHEN("set") shmem_barrier(0, 1, 2, sync_array);
    WHEN("large_set") shmem_barrier(1, 0, pes, sync_array);
    WHEN("check:put") shmem_putmem(block, page, 17, 0);
    WHEN("check:element") shmem_p(&page[512], 1, 0);
    WHEN("check:local") shmem_getmem(block, page, 24, 0);
    WHEN("check:strided") shmem_iput(page, page, 256, 1, 3, 0);
    WHEN("check:freed") shmem_atomic_inc(stale + 5, 0);
    WHEN("check:wait") shmem_test(stale, SHMEM_CMP_EQ, 0);
    WHEN("orphan") if (!fork()) for (;;) sleep(1);
    WHEN("orphan") raise(SIGSEGV);
    WHEN("lock") shmem_clear_lock(&word);
    WHEN("free") shmem_free(&word);
  }
  shmem_barrier_all();
  shmem_finalize();
  WHEN("after_finalize") shmem_p(&word, 1, 0);
}
