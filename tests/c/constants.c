/* With -mcmodel=medium, large arrays get segments of their own, and a read-only one lies between two
   writable ones. */
#include "check.h"

const long table[10000] = {7, [9999] = 8};
long initialised[10000] = {1};

int main(int argc, char **argv) {
  static long got, sum;
  start(argc, argv);
  shmem_long_get(&got, table + 9999, 1, next);
  shmem_long_sum_reduce(SHMEM_TEAM_WORLD, &sum, table, 1);
  CHECK(shmem_long_g(table, next) == 7 && got == 8 && sum == 7 * pes);
  shmem_long_atomic_add(initialised, 2, next);
  shmem_barrier_all();
  CHECK(initialised[0] == 3);
  shmem_finalize();
}
