/* What changes on a node with many PEs: a peer's variables are mapped on first access, and steps go
   through a combining tree. Each part joins the job anew, so that its access is the first. */
#include <pthread.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "check.h"

enum { MOST = 128, LONG = 512 };
static long word, lock, src[MOST * LONG], dst[MOST * LONG];
static uint64_t flag;

static long value(int pe, int i) { return 1000L * pe + i; }

/* The program's own mapping counts too. */
static int peers_mapped(void) { return mappings_with("symheap-globals") - 2; }

static void get(void) {
  CHECK(peers_mapped() == 0);
  CHECK(shmem_long_g(&src[3], next) == value(next, 3));
  CHECK(peers_mapped() == 1);
  /* Frequent accesses map all, so that they can be inlined. */
  EACH(i, 2000) CHECK(shmem_long_g(&src[i], next) == value(next, i));
  CHECK(peers_mapped() == pes - 1);
}

static void pointer(void) { CHECK(*(long *)shmem_ptr(&src[5], previous) == value(previous, 5)); }

static void signalled_put(void) {
  long *from_heap = NEW(long, 1);
  shmem_long_put_signal(from_heap, &src[1], 1, &flag, 7, SHMEM_SIGNAL_SET, next);
  shmem_signal_wait_until(&flag, SHMEM_CMP_EQ, 7);
  CHECK(*from_heap == value(previous, 1));
}

static void locked_count(void) {
  shmem_set_lock(&lock);
  shmem_long_p(&word, shmem_long_g(&word, 1) + 1, 1);
  shmem_clear_lock(&lock);
  shmem_barrier_all();
  CHECK(word == (me == 1 ? pes : 0));
}

static void large_sum(void) {
  shmem_long_sum_reduce(SHMEM_TEAM_WORLD, dst, src, LONG);
  EACH(i, LONG) CHECK(dst[i] == 1000L * pes * (pes - 1) / 2 + (long)pes * i);
}

static void all_to_all(void) {
  shmem_long_alltoall(SHMEM_TEAM_WORLD, dst, src, LONG);
  EACH(pe, pes) CHECK(dst[pe * LONG] == value(pe, me * LONG));
}

/* The input changes in every round, and some members are late enough for the others to sleep. */
static void small_collectives(void) {
  EACH(round, 20) {
    int root = 7 * round % pes;
    if (me == root && round % 5 == 0) usleep(20000);
    word = value(me, round);
    shmem_long_sum_reduce(SHMEM_TEAM_WORLD, &word, &word, 1);
    CHECK(word == 1000L * pes * (pes - 1) / 2 + (long)pes * round);
    shmem_long_broadcast(SHMEM_TEAM_WORLD, dst, &src[round], 1, root);
    CHECK(dst[0] == value(root, round));
  }
  CHECK(peers_mapped() == 0);
}

/* Each team reuses the mailboxes of the one before, and its tree has another shape. */
static void teams(void) {
  for (int size = pes - 1; size >= 32; size -= 1 + (size - 33) / 2) {
    shmem_team_t team;
    shmem_team_split_strided(SHMEM_TEAM_WORLD, pes - size, 1, size, NULL, 0, &team);
    if (team == SHMEM_TEAM_INVALID) continue;
    shmem_long_min_reduce(team, dst, &src[size], 1);
    CHECK(dst[0] == value(pes - size, size));
    shmem_team_destroy(team);
  }
}

static void untraceable(void) {
  CHECK(peers_mapped() == pes - 1);
  pointer();
}

static void run(void (*part)(void)) {
  shmem_init();
  word = flag = 0;
  EACH(i, pes * LONG) src[i] = value(me, i);
  shmem_barrier_all();
  part();
  shmem_finalize();
}

static void *after_main(void *main_thread) {
  CHECK(pthread_join((pthread_t)main_thread, NULL) == 0);
  run(pointer);
  exit(0);
}

#define WHEN(name) if (!strcmp(argv[1], name))

int main(int argc, char **argv) {
  start(argc, argv);
  CHECK(pes <= MOST);
  WHEN("counts") shmem_long_sum_reduce(SHMEM_TEAM_WORLD, dst, src, me == pes - 2 ? 2 : 1);
  WHEN("calls") me == 9 ? (void)shmem_malloc(8) : shmem_barrier_all();
  WHEN("deadlock") me == 20 ? shmem_wait_until(&word, SHMEM_CMP_EQ, 1) : shmem_barrier_all();
  shmem_finalize();
  WHEN("main_exits") {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, after_main, (void *)pthread_self()) == 0);
    pthread_exit(NULL);
  }
  void (*parts[])(void) = {get, pointer, signalled_put, locked_count, large_sum, all_to_all, small_collectives, teams};
  EACH(i, sizeof parts / sizeof *parts) run(parts[i]);
  /* Peers that /proc hides from each other pass their files as they join. Root needs its capability
     to open them, and loses that with the effective user. */
  CHECK(prctl(PR_SET_DUMPABLE, 0) == 0 && (geteuid() != 0 || seteuid(65534) == 0));
  run(untraceable);
}
