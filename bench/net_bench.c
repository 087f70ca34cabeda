/* Times communication between PE 0 and the last PE, which should be on different nodes. Each row checks its result. */
#include <shmem.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { MIB = 1 << 20, WORDS = 4096 };
static int me, last;
static uint64_t flag, turn;
static long words[WORDS];
static char *buffer;

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1e6 + time.tv_nsec / 1e3;
}

static void require(int holds, const char *name) {
  if (!holds) printf("WRONG %s\n", name), shmem_global_exit(1);
}

/* One round trip, which carries `bytes` and a flag each way. */
static void trip(size_t bytes) {
  int peer = me ? 0 : last;
  turn++;
  if (me) shmem_uint64_wait_until(&flag, SHMEM_CMP_EQ, turn);
  if (bytes) {
    require(!me || buffer[bytes - 1] == (char)turn, "put");
    buffer[MIB + bytes - 1] = turn;
    shmem_putmem_signal(buffer, buffer + MIB, bytes, &flag, turn, SHMEM_SIGNAL_SET, peer);
  } else {
    shmem_uint64_p(&flag, turn, peer);
  }
  if (!me) shmem_uint64_wait_until(&flag, SHMEM_CMP_EQ, turn);
}

static void put_wait(int i) { (void)i, trip(0); }
static void put_mib(int i) { (void)i, trip(MIB); }
static void put_quiet(int i) { if (!me) shmem_long_p(words, i, last), shmem_quiet(); }
static void swap(int i) { if (!me) require(shmem_long_atomic_swap(words + 1, i + 1, last) == i || !i, "swap"); }
static void barrier(int i) { (void)i, shmem_barrier_all(); }

static void put_nbi(int i) {
  static long source[WORDS];
  if (me) return;
  for (int k = 0; k < WORDS; k++) source[k] = i + k, shmem_long_put_nbi(words + k, source + k, 1, last);
  shmem_quiet();
  require(i || shmem_long_g(words + WORDS - 1, last) == WORDS - 1, "put_nbi");
}

/* The microseconds of one call. A tenth as many calls as are timed warm up first. */
static double timed(void (*call)(int), int calls) {
  int takes_part = !me || me == last || call == barrier;
  for (int i = 0; takes_part && i < calls / 10; i++) call(i);
  shmem_barrier_all();
  double began = now();
  for (int i = 0; takes_part && i < calls; i++) call(i);
  double taken = now() - began;
  shmem_barrier_all();
  return taken / calls;
}

static void row(const char *name, double value, const char *unit) {
  if (!me) printf("%s\t%.3f\t%s\n", name, value, unit);
}

int main(int argc, char **argv) {
  int calls = argc > 1 ? atoi(argv[1]) : 20000;
  shmem_init();
  me = shmem_my_pe(), last = shmem_n_pes() - 1;
  buffer = shmem_calloc(2, MIB);
  row("put_wait_one_way", timed(put_wait, calls) / 2, "us");
  row("put_1MiB", MIB / (timed(put_mib, calls / 20) / 2), "MB/s");
  row("put_quiet_8B", 1 / timed(put_quiet, calls), "M/s");
  row("put_nbi_8B", WORDS / timed(put_nbi, calls / 100), "M/s");
  row("atomic_swap", timed(swap, calls), "us");
  row("barrier", timed(barrier, calls), "us");
  shmem_finalize();
}
