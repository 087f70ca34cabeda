/* With an argument, PE 0 writes one byte past a block: `own`, or the `next` PE's. */
#include "check.h"

int main(int argc, char **argv) {
  shmem_init();
  join_ring(shmem_my_pe(), shmem_n_pes());
  shmem_free(shmem_malloc(5));
  char *block = shmem_realloc(shmem_calloc(7, 1), 1000);
  memset(block, 1, 1000);
  shmem_barrier_all();
  shmem_char_p(block + 999, 2, next);
  if (argc > 1 && me == 0) ((volatile char *)shmem_ptr(block, strcmp(argv[1], "own") ? next : me))[1000] = 3;
  shmem_barrier_all();
  CHECK(block[999] == 2);
  shmem_finalize();
}
