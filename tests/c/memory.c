/* A job's memory is bounded, and is released. The arguments are a space and a case. */
#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "check.h"

#define MIB ((size_t)1 << 20)

static long shared_mib(void) { return status_of("RssShmem") / 1024; }

static char *touched(shmem_team_t team, size_t bytes) {
  char *block = shmem_team_malloc(team, bytes);
  CHECK(block);
  return memset(block, 1 + me, bytes);
}

/* Large blocks are released from anywhere in the heap, and their neighbours stay intact. */
static void freed(void) {
  shmem_team_t world = SHMEM_TEAM_WORLD, alone, column;
  char *low = touched(world, 200 * MIB), *small = touched(world, 1), *high = touched(world, 40 * MIB);
  shmem_free(low);
  CHECK(shared_mib() < 100 && shmem_char_g(small, next) == 1 + next);
  static char copy[MIB];
  shmem_getmem(copy, high + 39 * MIB, MIB, next);
  CHECK(copy[0] == 1 + next && copy[MIB - 1] == 1 + next);

  low = touched(world, 200 * MIB);
  shmem_barrier_all();
  shmem_getmem(copy, low + 100 * MIB, MIB, next);
  CHECK(copy[0] == 1 + next && copy[MIB - 1] == 1 + next);
  shmem_free(high);
  shmem_free(low);
  CHECK(shared_mib() < 100);

  CHECK(shmem_team_split_2d(world, 1, NULL, 0, &alone, NULL, 0, &column) == 0);
  shmem_team_free(alone, touched(alone, 200 * MIB));
  CHECK(shared_mib() < 100);
}

static void freed_in_pieces(void) {
  char *blocks[256];
  EACH(i, 256) blocks[i] = touched(SHMEM_TEAM_WORLD, MIB);
  EACH(i, 256) shmem_free(blocks[i]);
  CHECK(shared_mib() < 100);
}

static long page_faults(void) {
  struct rusage usage;
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_minflt;
}

/* A loop that allocates and frees soon keeps its memory, and stops faulting pages in. */
static void loop(void) {
  EACH(round, 5) shmem_free(touched(SHMEM_TEAM_WORLD, 80 * MIB));
  long before = page_faults();
  EACH(round, 5) shmem_free(touched(SHMEM_TEAM_WORLD, 80 * MIB));
  CHECK(page_faults() - before < 1000);
}

/* Blocks that nobody has touched yet count too. */
static void overcommit(void) {
  size_t eighth = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE) / 8 / pes;
  void *blocks[9];
  int granted = 0;
  while (granted < 9 && (blocks[granted] = shmem_malloc(eighth))) granted++;
  CHECK(granted < 9);
  EACH(i, granted) shmem_free(blocks[i]);
  CHECK(shmem_malloc(granted > 1 ? eighth : 1));
}

static void *guard_the_node(void *unused) {
  for (;; usleep(2000)) CHECK(shared_mib() < 300);
  return unused;
}

static void locked(void) {
  pthread_t guard;
  pthread_create(&guard, NULL, guard_the_node, NULL);
  char *block = shmem_malloc(MIB);
  if (mlockall(MCL_CURRENT | MCL_FUTURE)) shmem_global_exit(SKIPPED);
  CHECK(shared_mib() < 100);
  shmem_char_p(block, 7, next);
  shmem_free(touched(SHMEM_TEAM_WORLD, 100 * MIB));
  CHECK(*block == 7 && shared_mib() < 100);
}

/* All other PEs send the last one small operations faster than it serves them. */
static void flood(void) {
  enum { COUNT = 30000 };
  int last = pes - 1;
  uint64_t *words = NEW(uint64_t, 3), one = 1, fetched;
  EACH(i, 100) shmem_atomic_fetch(words, last);
  shmem_barrier_all();
  long before = status_of("RssAnon");
  shmem_barrier_all();
  if (me != last) {
    EACH(i, COUNT) shmem_atomic_inc(words, last);
    EACH(i, COUNT) shmem_p(words + 1, one, last);
    EACH(i, COUNT) shmem_put_signal(words + 1, &one, 1, words + 2, 1, SHMEM_SIGNAL_ADD, last);
    EACH(i, COUNT) shmem_get_nbi(&fetched, words + 1, 1, last);
  }
  shmem_barrier_all();
  CHECK(shmem_g(words, last) == (uint64_t)COUNT * last && shmem_g(words + 2, last) == (uint64_t)COUNT * last);
  CHECK(status_of("RssAnon") - before < 64 << 10);
}

int main(int argc, char **argv) {
  const struct { const char *name; void (*run)(void); } cases[] = {
      {"freed", freed}, {"freed_in_pieces", freed_in_pieces}, {"loop", loop}, {"overcommit", overcommit}, {"locked", locked}, {"flood", flood}};
  start(argc, argv);
  int found = 0;
  EACH(i, sizeof cases / sizeof *cases) if (!strcmp(argv[2], cases[i].name)) found = 1, cases[i].run();
  CHECK(found);
  shmem_finalize();
}
