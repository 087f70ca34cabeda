/* The deprecated collectives on every active set, one after another with one pSync and no barrier. */
#include "check.h"

#define MOST 200
static long sync[SHMEM_SYNC_SIZE], work[MOST], src[2 * 7 * MOST], dst[2 * 7 * MOST];

static void on_set(int first, int log_stride, int size, int n) {
  int rank = (me - first) >> log_stride, root = size / 2, at = 0, salt = first + 10 * size;
#define SET first, log_stride, size
#define FROM(k, i) (10000 * (first + ((k) << log_stride)) + (i) + salt)
  EACH(i, 2 * size * n) src[i] = FROM(rank, i), dst[i] = -1;
  shmem_broadcast64(dst, src, n, root, SET, sync);
  EACH(i, n) CHECK(dst[i] == (rank == root ? -1 : FROM(root, i)));
  shmem_long_sum_to_all(dst, src, n, SET, work, sync);
  EACH(i, n) CHECK(dst[i] == (FROM(0, i) + FROM(size - 1, i)) * size / 2);
  shmem_fcollect64(dst, src, n, SET, sync);
  EACH(i, size * n) CHECK(dst[i] == FROM(i / n, i % n));
  shmem_collect32(dst, src, 2 * (rank % 2) * n, SET, sync);
  EACH(k, size) EACH(i, k % 2 * n) CHECK(dst[at++] == FROM(k, i));
  shmem_alltoall64(dst, src, n, SET, sync);
  EACH(i, size * n) CHECK(dst[i] == FROM(i / n, rank * n + i % n));
  shmem_alltoalls64(dst, src, 2, 1, n, SET, sync);
  EACH(i, size * n) CHECK(dst[2 * i] == FROM(i / n, rank * n + i % n));
  shmem_long_max_to_all(src, src, n, SET, work, sync);
  EACH(i, n) CHECK(src[i] == FROM(size - 1, i));

  static long bit, found[5];
  bit = 2L << rank | 1;
  shmem_long_and_to_all(found, &bit, 1, SET, work, sync), shmem_long_or_to_all(found + 1, &bit, 1, SET, work, sync);
  shmem_long_xor_to_all(found + 2, &bit, 1, SET, work, sync), shmem_long_min_to_all(found + 3, &bit, 1, SET, work, sync);
  shmem_long_prod_to_all(found + 4, &bit, 1, SET, work, sync);
  long all = (2L << size) - 1, product = 1;
  EACH(k, size) product *= 2L << k | 1;
  CHECK(found[0] == (size > 1 ? 1 : 3) && found[1] == all && found[2] == all - 1 + size % 2 && found[3] == 3 && found[4] == product);

  static int token;
  shmem_int_p(&token, salt, first + (((rank + 1) % size) << log_stride));
  shmem_barrier(SET, sync);
  CHECK(token == salt && sync[0] == SHMEM_SYNC_VALUE);
  shmem_sync(SET, sync);
}

int main(void) {
  /* Like programs written for those versions of the standard, it never finalises. */
  start_pes(0);
  start_pes(0);
  me = _my_pe(), pes = _num_pes();
  int sets = 0;
  EACH(first, pes) EACH(log_stride, 3) for (int size = 1; first + ((size - 1) << log_stride) < pes; size++) {
    int apart = me - first;
    sets++;
    if (apart < 0 || apart % (1 << log_stride) || apart >> log_stride >= size) continue;
    on_set(first, log_stride, size, 0), on_set(first, log_stride, size, 2), on_set(first, log_stride, size, MOST);
  }
  long *old = shrealloc(shmemalign(64, 8), 16);
  shfree(shmalloc(8)), shfree(old);
  printf("%d sets\n", sets);
}
