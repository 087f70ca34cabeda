/* Preloaded, it counts calls that the program has inlined. */
#include <pshmem.h>
#include <stdio.h>

static int calls;

long shmem_long_g(const long *source, int pe) {
  calls++;
  return pshmem_long_g(source, pe);
}

void shmem_finalize(void) {
  printf("profiled %d\n", calls);
  pshmem_finalize();
}
