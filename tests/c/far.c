/* A transfer of more than 4 GiB, and calls at offsets beyond that. */
#include "check.h"

int main(int argc, char **argv) {
  start(argc, argv);
  const size_t bytes = (4L << 30) + 4096, marks[] = {0, (2L << 30) + 1, 4L << 30, bytes - 1};
  char *large = shmem_space_malloc(space, bytes);
  if (!large) shmem_global_exit(SKIPPED);
  long *behind = NEW(long, 1 << 20);
  CHECK((char *)behind - large >= (ptrdiff_t)bytes);
  if (me == 0) {
    /* Only the marks' pages take memory. */
    char *own = calloc(bytes, 1), both[2];
    EACH(i, 4) own[marks[i]] = 1 + i;
    shmem_putmem(large, own, bytes, next);
    shmem_quiet();
    shmem_iget8(both, large, 1, 4L << 30, 2, next);
    CHECK(both[0] == 1 && both[1] == 3);
  }
  shmem_atomic_add(behind, me + 1, next);
  shmem_barrier_all();
  EACH(i, 4) CHECK(shmem_g(large + marks[i], 1 % pes) == 1 + i);
  shmem_sum_reduce(SHMEM_TEAM_WORLD, behind, behind, 1000);
  CHECK(shmem_g(behind, me) == pes * (pes + 1) / 2);
  shmem_finalize();
}
