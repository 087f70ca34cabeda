#include <shmem.h>
#include <stdio.h>

int main(void) {
  static long token;
  shmem_init();
  int me = shmem_my_pe();
  token = 100 + me;
  shmem_barrier_all();
  printf("PE %d read %ld\n", me, shmem_long_g(&token, (me + 1) % shmem_n_pes()));
  shmem_finalize();
}
