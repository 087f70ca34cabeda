// An extension with one function that uses an existing job, and one that initialises for itself.
#include <nvshmem.h>

extern "C" int pass_on(long *word) {
  nvshmem_long_p(word, 10 + nvshmem_my_pe(), (nvshmem_my_pe() + 1) % nvshmem_n_pes());
  nvshmem_barrier_all();
  return nvshmem_my_pe();
}

extern "C" int count_in_own_job() {
  nvshmem_init();
  int pes = nvshmem_n_pes();
  nvshmem_finalize();
  return pes;
}
