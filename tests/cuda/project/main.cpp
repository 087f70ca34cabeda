#include <nvshmem.h>

void in_library(int *data), in_program(int *data);

int main() {
  // This test selects the GPU before initialisation. The others select it afterwards.
  cudaSetDevice(0);
  nvshmem_init();
  int *data = (int *)nvshmem_malloc(sizeof(int)), me = nvshmem_my_pe();
  nvshmem_int_p(data, 1, me);
  nvshmem_quiet();
  in_library(data), in_program(data);
  nvshmemx_int_sum_reduce_on_stream(NVSHMEM_TEAM_WORLD, data, data, 1, 0);
  cudaDeviceSynchronize();
  printf("PE %d has %d\n", me, nvshmem_int_g(data, me));
  nvshmem_finalize();
}
