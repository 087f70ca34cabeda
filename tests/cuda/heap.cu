// Only members can access a team block, and large freed blocks return to the GPU. It needs four PEs.
#include "check.h"

#include <shmem.h>

// PEs 0 and 1 form one row, and PEs 2 and 3 another.
static long *row_block(shmem_team_t parent) {
  shmem_team_t row, column;
  CHECK(shmem_team_split_2d(parent, 2, nullptr, 0, &row, nullptr, 0, &column) == 0);
  return (long *)shmem_team_calloc(row, 4, sizeof(long));
}

__global__ void reach_members(long *block, long *world) {
  int me = nvshmem_my_pe(), partner = me ^ 1, outsider = me ^ 2;
  nvshmem_long_p(block, 10 + me, partner);
  nvshmem_long_atomic_add(block + 1, 20 + me, partner);
  nvshmem_long_p(world, 30 + me, outsider);
  nvshmem_long_put(block, world, 0, outsider);
  block[2] = nvshmem_ptr(block, partner) && nvshmem_ptr(world, outsider) && !nvshmem_ptr(block, outsider);
}

static void members() {
  // The first call opens the GPU, so the host's team block enters the kernels' table only afterwards.
  long *world = make<long>(1);
  for (shmem_team_t parent : {SHMEM_TEAM_GPU, SHMEM_TEAM_WORLD}) {
    long *block = row_block(parent);
    reach_members<<<1, 1, 0, stream>>>(block, world);
    settle();
    CHECK(read(block, 3) == (std::vector<long>{10 + (me ^ 1), 20 + (me ^ 1), 1}) && read(world, 1)[0] == 30 + (me ^ 2));
  }
}

__global__ void reach_outsider(long *block, int call) {
  if (call == 0) nvshmem_long_p(block, 1, 1);
  if (call == 1) nvshmem_long_atomic_inc(block + 3, 1);
  if (call == 2) nvshmemx_long_get_block(block, block + 1, 1, 1);
}

static void outsider() {
  int call = atoi(getenv("CALL"));
  make<long>(1);
  long *block = row_block(call == 1 ? SHMEM_TEAM_WORLD : SHMEM_TEAM_GPU);
  mark();
  if (me == 2) reach_outsider<<<1, 32, 0, stream>>>(block, call);
  cudaStreamSynchronize(stream);
  nvshmem_barrier_all();
}

// Whether the driver has memory at `at`. Other jobs may be changing the GPU's free memory.
static bool is_mapped(const void *at) {
  char byte;
  bool is_readable = cudaMemcpy(&byte, at, 1, cudaMemcpyDeviceToHost) == cudaSuccess;
  cudaGetLastError();
  return is_readable;
}

__global__ void store(long *at, long value, int pe) { nvshmem_long_p(at, value, pe); }

static void passes_on(long *at, long round) {
  store<<<1, 1, 0, stream>>>(at, round + me, next);
  settle();
  CHECK(read(at, 1)[0] == round + previous);
  nvshmem_barrier_all();
}

static void freed() {
  const size_t count = 32 << 20;
  long *low = make<long>(count), *high = make<long>(count), *theirs = (long *)nvshmem_ptr(low, next);
  nvshmem_free(low);
  CHECK(!is_mapped(low + count / 2) && !is_mapped(theirs + count / 2) && is_mapped(high));
  passes_on(high, 100);
  // The hole is mapped again, and after a few rounds it stays mapped.
  EACH(round, 6) {
    low = make<long>(count);
    passes_on(low + count - 1, 10 * round);
    nvshmem_free(low);
  }
  CHECK(is_mapped(low + count / 2));
}

int main(int, char **argv) { return run_case(argv, {CASE(members), CASE(outsider), CASE(freed)}); }
