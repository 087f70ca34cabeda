#include <nvshmemx.h>

static __global__ void sum(int *data) { nvshmemx_int_sum_reduce_warp(NVSHMEM_TEAM_WORLD, data, data, 1); }

void PART(int *data) { sum<<<1, 32>>>(data); }
