// What the parity tests do not cover: the draft specification's names and contexts, global variables,
// collective launches and registered buffers.
#include <shmemg.h>

#include "check.h"

static long inbox[5], counter;

__global__ void on_host_memory(long *global, long *count, long *heap, long *device) {
  int me = nvshmem_my_pe(), next = (me + 1) % nvshmem_n_pes();
  long own[] = {me, 10 + me};
  nvshmem_long_put(global, own, 2, next);
  nvshmem_long_p(heap, 20 + me, next);
  nvshmem_barrier_all();
  nvshmem_long_sum_reduce(NVSHMEM_TEAM_WORLD, global + 2, global, 2);
  device[0] = nvshmem_long_g(heap, next);
  device[1] = *(long *)nvshmem_ptr(global + 1, next);
  device[2] = !nvshmem_ptr(own, next) + !nvshmemx_mc_ptr(NVSHMEM_TEAM_WORLD, device);
  nvshmem_long_atomic_add(count, 1 + me, 0);
  // A variable as the local side, and an empty collective at an arbitrary address.
  nvshmem_long_put(device + 3, global + 1, 1, next);
  nvshmem_long_sum_reduce(NVSHMEM_TEAM_WORLD, me ? global : nullptr, me ? nullptr : heap, 0);
  nvshmem_barrier_all();
  nvshmem_long_get(global + 4, device + 3, 1, next);
}

void globals() {
  long *device = make<long>(4), *heap = (long *)shmem_calloc(1, sizeof(long)), sum = pes * (pes - 1) / 2;
  on_host_memory<<<1, 1, 0, stream>>>(inbox, &counter, heap, device);
  settle();
  CHECK(inbox[0] == previous && inbox[2] == sum && inbox[3] == sum + 10 * pes && *heap == 20 + previous);
  CHECK(read(device, 3) == std::vector<long>({20 + me, 10 + me, 2}));
  CHECK(counter == (me ? 0 : sum + pes) && inbox[4] == 10 + previous);
}

// The context's team has the PEs in reverse order.
__global__ void in_context(shmem_ctx_t ctx, shmem_team_t team, long *data, uint64_t *signal) {
  int rank = shmemg_team_my_pe(team), to = (rank + 1) % shmemg_team_n_pes(team);
  data[100 + threadIdx.x] = 1000 * shmemg_my_pe() + threadIdx.x;
  shmemg_ctx_long_put_signal_tg(ctx, data, data + 100, blockDim.x, signal, 7, SHMEM_SIGNAL_SET, to);
  data[200 + threadIdx.x] = shmemg_signal_wait_until_tg(signal, SHMEM_CMP_NE, 0) + data[blockDim.x - 1 - threadIdx.x];
  if (threadIdx.x == 0) shmemg_ctx_long_atomic_add(ctx, data + 99, 1, 0), shmemg_ctx_quiet(ctx);
  shmemg_sync_all_tg();
  if (threadIdx.x < 32) data[300 + threadIdx.x] = shmemg_long_test_htg(data + 99, SHMEM_CMP_EQ, shmemg_n_pes());
  shmemg_long_max_reduce_tg(team, data + 98, data + 100, 1);
}

void contexts() {
  long *data = (long *)shmemg_calloc(400, sizeof(long));
  uint64_t *signal = (uint64_t *)shmemg_calloc(1, 8);
  shmem_team_t team;
  shmem_ctx_t ctx;
  CHECK(!shmem_team_split_strided(SHMEM_TEAM_WORLD, pes - 1, -1, pes, NULL, 0, &team) && !shmem_team_create_ctx(team, 0, &ctx));
  in_context<<<1, 70, 0, stream>>>(ctx, team, data, signal);
  std::vector<long> got = read(data, 400);
  EACH(i, 70) CHECK(got[200 + i] == 7 + 1000 * next + 69 - i);
  EACH(i, 32) CHECK(got[300 + i] == (me == pes - 1));
  CHECK(got[98] == 1000 * (pes - 1));
}

__global__ void find_greatest(double2 *pairs) {
  int me = nvshmem_my_pe();
  pairs[0] = {-1.0 * me, 5.0 + me}, pairs[1] = {1.0 * (me > 0), 1.0 * me};
  nvshmemx_double2_maxloc_reduce_block(NVSHMEM_TEAM_WORLD, pairs + 2, pairs, 2);
}

void maxloc() {
  double2 *pairs = make<double2>(4);
  find_greatest<<<1, 64, 0, stream>>>(pairs);
  std::vector<double2> got = read(pairs + 2, 2);
  CHECK(got[0].x == 0 && got[0].y == 5 && got[1].x == 1 && got[1].y == 1);
}

// Terminates only if every block of every PE is resident at once.
__global__ void count_blocks(int *total) {
  if (threadIdx.x) return;
  EACH(pe, nvshmem_n_pes()) nvshmem_int_atomic_inc(total, pe);
  nvshmem_int_wait_until(total, NVSHMEM_CMP_EQ, gridDim.x * nvshmem_n_pes());
}

void launches() {
  int *total = make<int>(1), most = 0;
  void *args[] = {&total};
  const void *kernel = (const void *)count_blocks;
  CHECK(nvshmemx_init_status() >= NVSHMEM_STATUS_IS_INITIALIZED);
  CHECK(!nvshmemx_collective_launch_query_gridsize(kernel, 256, args, 0, &most) && most > 1);
  // A grid that is too large on one PE is refused on all.
  CHECK(nvshmemx_collective_launch(kernel, most + (me == 1), 256, args, 0, stream) == NVSHMEMX_ERROR_COLLECTIVE_LAUNCH_FAILED);
  CHECK(!nvshmemx_collective_launch(kernel, most, 256, args, 0, stream));
  CHECK(read(total, 1)[0] == most * pes);
}

__global__ void swap_with(int *symmetric, int *local, int pe) {
  nvshmemx_int_put_block(symmetric, local, 100, pe);
  nvshmemx_barrier_all_block();
  nvshmemx_int_get_block(local, symmetric, 100, nvshmem_my_pe());
}

// Memory that the program has mapped itself.
static int *map_own(size_t bytes) {
  CUmemAllocationProp where = {CU_MEM_ALLOCATION_TYPE_PINNED, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, {CU_MEM_LOCATION_TYPE_DEVICE}};
  CUDA(cudaGetDevice(&where.location.id));
  CUmemAccessDesc access = {where.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  CUmemGenericAllocationHandle memory;
  CUdeviceptr at;
  DRIVER(cuMemCreate, &memory, bytes, &where, 0);
  DRIVER(cuMemAddressReserve, &at, bytes, 0, 0, 0);
  DRIVER(cuMemMap, at, bytes, 0, memory, 0);
  DRIVER(cuMemSetAccess, at, bytes, &access, 1);
  return (int *)at;
}

void buffers() {
  size_t bytes = 4 << 20;
  int *own = map_own(bytes), *plain;
  std::vector<int> local(100);
  CHECK(!nvshmemx_buffer_register(local.data(), 400) && nvshmemx_buffer_register(&local[5], 4) == NVSHMEMX_ERROR_INVALID_VALUE);
  void *first = nullptr;
  EACH(round, 2) {
    int *symmetric = (int *)nvshmemx_buffer_register_symmetric_at_preferred_address(own, bytes, first, 0);
    CHECK(symmetric && (!first || symmetric == first));
    first = symmetric;
    EACH(i, 100) local[i] = 1000 * me + i + round;
    swap_with<<<1, 64, 0, stream>>>(symmetric + bytes / 4 - 100, local.data(), next);
    CHECK(read(own + bytes / 4 - 100, 100) == local && local[99] == 1000 * previous + 99 + round);
    CHECK(nvshmem_int_g(symmetric + bytes / 4 - 1, next) == 1000 * me + 99 + round);
    CHECK(!nvshmemx_buffer_unregister_symmetric(symmetric, bytes));
  }
  CHECK(!nvshmemx_buffer_unregister(local.data()) && nvshmemx_buffer_unregister(local.data()) == NVSHMEMX_ERROR_INVALID_VALUE);
  CHECK(!nvshmemx_buffer_register(local.data(), 400));
  nvshmemx_buffer_unregister_all();
  CHECK(nvshmemx_buffer_unregister(local.data()) == NVSHMEMX_ERROR_INVALID_VALUE);
  CUDA(cudaMalloc(&plain, bytes));
  CHECK(!nvshmemx_buffer_register_symmetric(me == 1 ? plain : own, bytes, 0) && !nvshmemx_buffer_register_symmetric(own, 1000, 0));
  CHECK(read(own + bytes / 4 - 100, 100) == local);
}

// PE 1 makes a mistake, for which the others wait in a barrier.
__global__ void err(int mistake, long *data, long *plain, long *freed, nvshmem_team_t destroyed) {
  if (nvshmem_my_pe() == 1) switch (mistake) {
    case 0: nvshmem_long_p(data, 1, nvshmem_n_pes()); break;
    case 1: nvshmem_long_atomic_inc(plain, 0); break;
    case 2: nvshmem_long_wait_until(data, 17, 0); break;
    case 3: nvshmem_team_sync(destroyed); break;
    case 4: nvshmem_long_sum_reduce(NVSHMEM_TEAM_WORLD, data, data, 1); break;
    case 5: nvshmem_global_exit(7); break;
    case 6: nvshmem_long_wait_until(data, NVSHMEM_CMP_GE, 3); break;
    case 7: return;
    case 8: nvshmem_long_put(data, plain, 2, 0); break;
    case 9: nvshmem_long_atomic_inc(freed, 0); break;
    case 10: nvshmem_long_get(data, data + 1, 1, 0);
  }
  if (mistake == 11) nvshmem_long_broadcast(NVSHMEM_TEAM_WORLD, data, data, 1, nvshmem_my_pe() == 1);
  nvshmem_barrier_all();
}

void mistake() {
  long *data = make<long>(1), *freed = make<long>(1), *plain;
  nvshmem_team_t team;
  nvshmem_free(freed);
  CUDA(cudaMalloc(&plain, 16));
  CHECK(!nvshmem_team_split_strided(NVSHMEM_TEAM_WORLD, 0, 1, pes, NULL, 0, &team));
  nvshmem_team_destroy(team);
  mark();
  int which = atoi(getenv("MISTAKE"));
  err<<<1, 1, 0, stream>>>(which, data, plain, freed, team);
  if (which == 7) nvshmem_finalize();
}

__global__ void reduce_in_each_block(long *data) {
  EACH(round, 1000) nvshmemx_long_sum_reduce_block(NVSHMEM_TEAM_WORLD, data + blockIdx.x, data + blockIdx.x, 1);
}

void two_blocks() { reduce_in_each_block<<<2, 64, 0, stream>>>(make<long>(2)); }

int main(int, char **argv) {
  return run_case(argv, {CASE(globals), CASE(contexts), CASE(maxloc), CASE(launches), CASE(buffers), CASE(mistake), CASE(two_blocks)});
}
