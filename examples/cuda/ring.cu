#include <nvshmem.h>

// Sends this PE's number to the next PE, then sums what all PEs received.
__global__ void ring(int *inbox, int *total, uint64_t *arrived) {
  if (threadIdx.x == 0) {
    int me = nvshmem_my_pe(), next = (me + 1) % nvshmem_n_pes();
    nvshmem_int_put_signal(inbox, &me, 1, arrived, 1, NVSHMEM_SIGNAL_SET, next);
    nvshmem_signal_wait_until(arrived, NVSHMEM_CMP_EQ, 1);
  }
  nvshmemx_int_sum_reduce_block(NVSHMEM_TEAM_WORLD, total, inbox, 1);
}

int main() {
  nvshmem_init();
  int gpus = 1, got[2];
  cudaGetDeviceCount(&gpus);
  cudaSetDevice(nvshmem_team_my_pe(NVSHMEMX_TEAM_NODE) % gpus);
  int *data = (int *)nvshmem_malloc(sizeof got);
  uint64_t *arrived = (uint64_t *)nvshmem_calloc(1, sizeof *arrived);
  ring<<<1, 64>>>(data, data + 1, arrived);
  cudaMemcpy(got, data, sizeof got, cudaMemcpyDeviceToHost);
  if (cudaError_t error = cudaGetLastError()) {
    fprintf(stderr, "PE %d: %s\n", nvshmem_my_pe(), cudaGetErrorString(error));
    nvshmem_global_exit(1);
  }
  printf("PE %d got %d, and the total is %d\n", nvshmem_my_pe(), got[0], got[1]);
  nvshmem_finalize();
}
