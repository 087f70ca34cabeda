/* Team collectives of every type, with empty, small and large buffers. */
#include <complex.h>

#include "check.h"

#define MOST 600
static const int counts[] = {0, 3, MOST};
static shmem_team_t team;
static int rank, size;

/* Member k's element i. Sums and products of these are exact in every type. */
static int value(int k, int i) { return k < 4 ? 1 + (k + i) % 3 : (k + i) % 2 ? 1 : 1 - (k == 5); }

#define REDUCED(T, call, members, first, combined) \
  do { \
    STORE(src, own); \
    CHECK(call == 0); \
    LOAD(seen, dst); \
    EACH(j, n) { \
      T a = 0, b; \
      EACH(k, members) b = (T)value(k, first + j), a = k ? (T)(combined) : b; \
      CHECK(seen[j] == a); \
    } \
  } while (0)

/* The second half of the calls is in place. */
#define REDUCTIONS(name, T, more) \
  static void reductions_##name(void) { \
    T *src = NEW(T, MOST), *other = NEW(T, MOST), own[MOST], seen[MOST]; \
    EACH(i, MOST) own[i] = (T)value(rank, i); \
    EACH(form, 6) { \
      int n = counts[form % 3]; \
      T *dst = form < 3 ? other : src; \
      REDUCED(T, shmem_sum_reduce(team, dst, src, n), size, 0, a + b); \
      REDUCED(T, shmem_prod_reduce(team, dst, src, n), size, 0, a * b); \
      REDUCED(T, shmem_sum_inscan(team, dst, src, n), rank + 1, 0, a + b); \
      REDUCED(T, shmem_sum_exscan(team, dst, src, n), rank, 0, a + b); \
      more; \
      n /= size; \
      REDUCED(T, shmemx_sum_reducescatter(team, dst, src, n), size, rank * n, a + b); \
    } \
    shmem_free(src), shmem_free(other); \
  }
#define ORDERED(T) \
  REDUCED(T, shmem_min_reduce(team, dst, src, n), size, 0, a < b ? a : b); \
  REDUCED(T, shmem_max_reduce(team, dst, src, n), size, 0, a > b ? a : b)
#define INTEGER(name, T) \
  REDUCTIONS(name, T, ORDERED(T); REDUCED(T, shmem_and_reduce(team, dst, src, n), size, 0, a & b); \
             REDUCED(T, shmem_or_reduce(team, dst, src, n), size, 0, a | b); \
             REDUCED(T, shmem_xor_reduce(team, dst, src, n), size, 0, a ^ b))
INTEGER_TYPES(INTEGER)
REDUCTIONS(float, float, ORDERED(float))
REDUCTIONS(double, double, ORDERED(double))
REDUCTIONS(longdouble, long double, ORDERED(long double))
REDUCTIONS(complexf, float _Complex, )
REDUCTIONS(complexd, double _Complex, )

static void movement(void) {
  int all = 2 * MOST * size, *src = NEW(int, all), *dst = NEW(int, all), own[all], seen[all];
  EACH(form, 3) {
    int n = counts[form], at = 0;
    EACH(i, all) own[i] = 100000 * rank + i + form;
    STORE(src, own);
#define FROM(k, i) (100000 * (k) + (i) + form)
    CHECK(!shmem_broadcast(team, dst, src, n, size - 1));
    LOAD(seen, dst);
    EACH(i, n) CHECK(seen[i] == FROM(size - 1, i));
    CHECK(!shmem_fcollectmem(team, dst, src, n * sizeof(int)));
    LOAD(seen, dst);
    EACH(i, n * size) CHECK(seen[i] == FROM(i / n, i % n));
    CHECK(!shmem_collect(team, dst, src, rank % 2 ? n : 1));
    LOAD(seen, dst);
    EACH(k, size) EACH(i, k % 2 ? n : 1) CHECK(seen[at++] == FROM(k, i));
    CHECK(!shmem_alltoall(team, dst, src, n));
    LOAD(seen, dst);
    EACH(i, n * size) CHECK(seen[i] == FROM(i / n, rank * n + i % n));
    CHECK(!shmem_alltoalls(team, dst, src, 1, 2, n));
    LOAD(seen, dst);
    EACH(i, n * size) CHECK(seen[i] == FROM(i / n, 2 * (rank * n + i % n)));
  }
  CHECK(!shmem_fcollectmem(team, NULL, NULL, 0) && !shmem_collectmem(team, NULL, NULL, 0));
}

/* Edge cases of each type's arithmetic, and sources that are constants. */
static void particular(void) {
  static const long ones[MOST] = {1, [MOST - 1] = 1};
  static double _Complex turn = I;
  static long double tiny[1];
  static signed char low;
  long *sums = NEW(long, MOST), seen[MOST];
  double _Complex expected = 1;
  tiny[0] = rank ? 0x1p-60L : 1, low = rank ? 1 : -1;
  shmem_prod_reduce(team, &turn, &turn, 1), shmem_sum_reduce(team, tiny, tiny, 1), shmem_min_reduce(team, &low, &low, 1);
  EACH(k, size) expected *= I;
  CHECK(turn == expected && tiny[0] == 1 + (size - 1) * 0x1p-60L && low == -1);
  EACH(form, 2) {
    shmem_sum_reduce(team, sums, ones, counts[1 + form]);
    LOAD(seen, sums);
    CHECK(seen[0] == size && seen[MOST - 1] == form * size);
  }
}

/* From 256 on bfloat16 has no odd numbers, nor half from 2048, so only a wider sum keeps the ones. */
#define HALVES(name, ONE, LARGE) \
  static void reductions_##name(void) { \
    shmemx_##name##_t *src = NEW(shmemx_##name##_t, 2), *dst = NEW(shmemx_##name##_t, 2), seen[2]; \
    shmemx_##name##_t own[2] = {{rank == 0 ? LARGE : rank <= (size - 1) / 2 * 2 ? ONE : 0}, {ONE + rank}}; \
    STORE(src, own); \
    CHECK(!shmemx_sum_reduce(team, dst, src, 1) && !shmemx_##name##_max_reduce(team, dst + 1, src + 1, 1)); \
    LOAD(seen, dst); \
    CHECK(seen[0].bits == LARGE + (size - 1) / 2 && seen[1].bits == ONE + size - 1); \
  }
HALVES(half, 0x3c00, 0x6800)
HALVES(bfloat16, 0x3f80, 0x4380)

/* Unlike a sync, a barrier completes the puts. */
static void barrier(void) {
  int *word = NEW(int, 1);
  shmem_put_nbi(word, &me, 1, next);
  CHECK(!shmemx_barrier(team) && shmem_g(word, me) == previous);
  shmem_put_nbi(word, &pes, 1, me), shmem_quiet(), shmem_sync_all();
  CHECK(shmem_g(word, next) == pes);
}

/* The result spills into the source, which a small call survives. */
static void overlapping(void) {
  static long both[65];
  EACH(form, 2) {
    both[1] = rank;
    (form ? shmem_long_collect : shmem_long_fcollect)(team, both, both + 1, 1);
    EACH(k, size) CHECK(both[k] == k);
  }
}

int main(int argc, char **argv) {
  start(argc, argv);
  CHECK(!shmem_team_split_strided(SHMEM_TEAM_WORLD, pes - 1, -1, pes, NULL, 0, &team));
  rank = shmem_team_my_pe(team), size = shmem_team_n_pes(team);
#define RUN(name, T) reductions_##name();
  REAL_TYPES(RUN)
  reductions_complexf(), reductions_complexd(), reductions_half(), reductions_bfloat16();
  movement(), particular(), barrier(), overlapping();
  shmem_finalize();
}
