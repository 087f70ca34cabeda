/* Uses one pSync array after another, until the library refuses. */
#include <shmem.h>

static long sync[60000][SHMEM_SYNC_SIZE];

int main(void) {
  shmem_init();
  for (int i = 0; i < 60000; i++) shmem_barrier(0, 0, 1, sync[i]);
  shmem_finalize();
}
