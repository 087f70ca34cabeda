// An extension that makes no call to start, and one that does.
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
