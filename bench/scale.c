/* How time and memory grow with a job: `oshrun -np PES ./scale CASE N` runs one case of size N.
   Output: one row of the case, the PEs, N, and the means over the PEs of their CPU time, their peak
   resident memory and their page tables. Each is for the whole process, its start included. */
#include <shmemx.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define EACH(i, count) for (long i = 0; i < (count); i++)
#define CHECK(holds) ((holds) ? (void)0 : (fprintf(stderr, "PE %d: not %s\n", me, #holds), exit(1)))

static int me, pes;

static shmem_team_t split(int size) {
  shmem_team_t team;
  CHECK(!shmem_team_split_strided(SHMEM_TEAM_WORLD, 0, 1, size, NULL, 0, &team));
  return team;
}

static void sum_on(shmem_team_t team) {
  static int one = 1, sum;
  shmem_int_sum_reduce(team, &sum, &one, 1);
  CHECK(sum == pes);
}

static void sums(long n) { EACH(i, n) sum_on(SHMEM_TEAM_WORLD); }

/* All wait for PE 0, which is busy for n seconds. */
static void waiting(long n) { if (me == 0) sleep(n); }

static void teams(long n) {
  shmem_team_t all[n];
  EACH(i, n) all[i] = split(pes);
  EACH(round, 1000) EACH(i, n) sum_on(all[i]);
  EACH(i, n) shmem_team_destroy(all[i]);
}

static void team_cycles(long n) {
  EACH(i, n) {
    shmem_team_t team = split(pes);
    sum_on(team);
    shmem_team_destroy(team);
  }
}

/* Every other block is replaced by a larger one, which leaves holes. */
static void blocks(long n) {
  void **all = calloc(n, sizeof *all);
  EACH(i, n) CHECK(all[i] = shmem_malloc(256));
  EACH(i, n / 2) shmem_free(all[2 * i]);
  EACH(i, n / 2) CHECK(all[2 * i] = shmem_malloc(512));
  EACH(i, n) shmem_free(all[i]);
}

/* Each block leaves a hole that is large enough for the next one, but misaligned for it. */
static void aligned_blocks(long n) { EACH(i, n) CHECK(shmem_align(4096, 256)); }

/* PE 0 has blocks of its own, so the PEs' holes differ. */
static void team_blocks(long n) {
  shmem_team_t first = split(1);
  EACH(i, n) {
    if (me == 0) CHECK(shmem_team_malloc(first, 256));
    CHECK(shmem_malloc(512));
  }
}

/* Allocates two buffers of n MiB, and does a put and a sum on them. */
static void mebibytes(long n) {
  long count = (n << 20) / sizeof(long), *src = shmem_malloc(n << 20), *dst = shmem_malloc(n << 20);
  CHECK(src && dst);
  EACH(i, count) src[i] = i;
  shmem_long_put(dst, src, count, (me + 1) % pes);
  shmem_barrier_all();
  shmem_long_sum_reduce(SHMEM_TEAM_WORLD, src, dst, count);
  EACH(i, count) CHECK(src[i] == i * pes);
}

/* Reads a field of /proc/self/status, in MiB. */
static double status_of(const char *name) {
  char line[256];
  double kib = 0;
  FILE *status = fopen("/proc/self/status", "r");
  while (fgets(line, sizeof line, status))
    if (!strncmp(line, name, strlen(name))) kib = atof(line + strlen(name) + 1);
  fclose(status);
  return kib / 1024;
}

#define CASE(name) {#name, name}
static const struct { const char *name; void (*run)(long); } cases[] = {
    CASE(sums), CASE(waiting), CASE(teams), CASE(team_cycles),
    CASE(blocks), CASE(aligned_blocks), CASE(team_blocks), CASE(mebibytes)};
#define CASES (long)(sizeof cases / sizeof *cases)

int main(int argc, char **argv) {
  void (*run)(long) = NULL;
  EACH(i, CASES) if (argc == 3 && !strcmp(argv[1], cases[i].name) && atol(argv[2]) > 0) run = cases[i].run;
  if (!run) {
    fprintf(stderr, "usage: %s CASE N, with N above 0 and a case of:", argv[0]);
    EACH(i, CASES) fprintf(stderr, " %s%s", cases[i].name, i + 1 < CASES ? "" : "\n");
    return 2;
  }
  shmem_init();
  me = shmem_my_pe(), pes = shmem_n_pes();
  run(atol(argv[2]));
  shmem_barrier_all();

  static double used[3];
  used[0] = 1e3 * clock() / CLOCKS_PER_SEC, used[1] = status_of("VmHWM"), used[2] = status_of("VmPTE");
  shmem_double_sum_reduce(SHMEM_TEAM_WORLD, used, used, 3);
  if (me == 0)
    printf("%s\t%d PEs\t%s\t%.1f ms\t%.1f MiB\t%.2f MiB\n", argv[1], pes, argv[2], used[0] / pes, used[1] / pes, used[2] / pes);
  shmem_finalize();
}
