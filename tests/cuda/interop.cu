// symheap beside the program's own CUDA calls, kernels and contexts.
#include <shmemg.h>
#include <shmemx.h>
#include <signal.h>

#include "check.h"

constexpr nvshmem_team_t WORLD = NVSHMEM_TEAM_WORLD;

__global__ void signal_all(uint64_t *flags) {
  EACH(pe, nvshmem_n_pes()) nvshmemx_signal_op(flags + nvshmem_my_pe(), 1, NVSHMEM_SIGNAL_SET, pe);
}

// cudaMemset and cudaMemcpy are complete before a later allocation, collective or barrier.
void blocking_copies() {
  EACH(round, 30) {
    uint64_t *flags = (uint64_t *)nvshmem_malloc(pes * sizeof *flags);
    CUDA(cudaMemset(flags, 0, pes * sizeof *flags));
    int *data = (int *)nvshmem_malloc(2 * pes * sizeof *data);
    signal_all<<<1, 1, 0, stream>>>(flags);
    settle();
    CHECK(read(flags, pes) == std::vector<uint64_t>(pes, 1));

    std::vector<int> mine(pes, 10 * round + me);
    CUDA(cudaMemcpy(data, mine.data(), pes * sizeof *data, cudaMemcpyHostToDevice));
    nvshmem_int_alltoall(WORLD, data + pes, data, 1);
    std::vector<int> got = read(data + pes, pes);
    EACH(pe, pes) CHECK(got[pe] == int(10 * round + pe));
    nvshmem_free(data), nvshmem_free(flags);
  }
  size_t bytes = 128 << 20;
  unsigned char *large = make<unsigned char>(bytes);
  for (int value = 1; value <= 10; value++) {
    CUDA(cudaMemset(large, value, bytes));
    nvshmem_barrier_all();
    CHECK(nvshmem_uchar_g(large + bytes - 1, next) == value);
    nvshmem_barrier_all();
  }
}

__global__ void reach_self(uint64_t *plain) {
  int me = nvshmem_my_pe();
  nvshmem_uint64_p(plain, 7, me);
  nvshmem_uint64_put(plain + 1, plain, 1, me);
  nvshmem_uint64_atomic_add(plain + 2, 1 + nvshmem_uint64_g(plain + 1, me), me);
  nvshmem_uint64_put_signal(plain + 3, plain, 1, plain + 4, 5, NVSHMEM_SIGNAL_ADD, me);
}

// A PE can target its own memory even if that is not symmetric.
void own_memory() {
  uint64_t *plain, nine = 9;
  nvshmem_barrier_all();
  CUDA(cudaMalloc(&plain, 7 * sizeof *plain));
  CUDA(cudaMemset(plain, 0, 7 * sizeof *plain));
  reach_self<<<1, 1, 0, stream>>>(plain);
  nvshmemx_uint64_put_on_stream(plain + 5, plain + 4, 1, me, stream);
  nvshmem_uint64_put(plain + 6, &nine, 1, me);
  CHECK(read(plain, 7) == std::vector<uint64_t>({7, 7, 8, 7, 5, 5, 9}));
}

__global__ void idle(long cycles) {
  for (long began = clock64(); clock64() - began < cycles;) {}
}

// This kernel can start only when all of the GPU's threads are free.
__global__ void __launch_bounds__(1024, 2) take_the_gpu(int *data, int value) {
  cooperative_groups::this_grid().sync();
  SHARE(i, 1 << 18) data[i] = value;
}

// The later collective must not hold multiprocessors while the earlier one's stream needs them.
void order_of_streams() {
  int *first = make<int>(1 << 18), *second = make<int>(1 << 18), blocks, value = 1;
  void *args[] = {&first, &value};
  CHECK(!nvshmemx_collective_launch_query_gridsize((void *)take_the_gpu, 1024, args, 0, &blocks));
  cudaStream_t other;
  CUDA(cudaStreamCreateWithFlags(&other, cudaStreamNonBlocking));
  for (; value < 6; value++) {
    idle<<<1, 1, 0, stream>>>(4000000);
    CUDA(cudaLaunchCooperativeKernel((void *)take_the_gpu, blocks, 1024, args, 0, stream));
    nvshmemx_int_sum_reduce_on_stream(WORLD, first, first, 1 << 18, stream);
    nvshmemx_int_sum_reduce_on_stream(WORLD, second, first, 1 << 18, other);
    CUDA(cudaStreamSynchronize(other));
    CHECK(read(second + (1 << 18) - 1, 1)[0] == value * pes * pes);
    settle();
  }
  // A new stream may get the handle of one that was destroyed with a collective still queued.
  EACH(round, 40) {
    idle<<<1, 1, 0, other>>>(200000);
    nvshmemx_int_max_reduce_on_stream(WORLD, first, first, 1, other);
    CUDA(cudaStreamDestroy(other));
    CUDA(cudaStreamCreateWithFlags(&other, cudaStreamNonBlocking));
    nvshmemx_int_max_reduce_on_stream(WORLD, second, first, 1, other);
    CUDA(cudaStreamSynchronize(other));
  }
  CHECK(read(second, 1)[0] == 5 * pes);
}

__global__ void __launch_bounds__(1024) await_peer(uint64_t *flag, int op) {
  if (threadIdx.x == 0) {
    // By then all blocks of both PEs are resident.
    for (long began = clock64(); blockIdx.x == 0 && clock64() - began < 200000000;) {}
    if (blockIdx.x == 0) nvshmemx_signal_op(flag, 3, op, (nvshmem_my_pe() + 1) % nvshmem_n_pes());
    nvshmem_signal_wait_until(flag, NVSHMEM_CMP_EQ, 3);
  }
  __syncthreads();
}

// A signal from another node reaches the largest collective grid, and one that fills the GPU.
void full_grid() {
  for (int op : {NVSHMEM_SIGNAL_SET, NVSHMEM_SIGNAL_ADD}) {
    uint64_t *flag = make<uint64_t>(1);
    void *args[] = {&flag, &op};
    int blocks = 0;
    CHECK(!nvshmemx_collective_launch_query_gridsize((void *)await_peer, 1024, args, 0, &blocks));
    CHECK(!nvshmemx_collective_launch((void *)await_peer, blocks, 1024, args, 0, stream));
    CHECK(read(flag, 1)[0] == 3);
    // This grid leaves no room for another block, if the PEs share the GPU.
    int multiprocessors, each;
    CUDA(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, 0));
    CUDA(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, await_peer, 1024, 0));
    flag = make<uint64_t>(1);
    await_peer<<<each * multiprocessors / pes, 1024, 0, stream>>>(flag, op);
    CHECK(read(flag, 1)[0] == 3);
  }
}

static CUcontext current_context() {
  CUcontext context;
  DRIVER(cuCtxGetCurrent, &context);
  return context;
}

// Calls leave the thread's context as it was: another one, or none.
void callers_context() {
  int *data = make<int>(1);
  CUcontext ours = current_context(), other;
  CUdevice device;
  DRIVER(cuCtxGetDevice, &device);
  void *create;
  CUDA(cudaGetDriverEntryPointByVersion("cuCtxCreate", &create, 3020, cudaEnableDefault));
  CHECK(((CUresult(*)(CUcontext *, unsigned, CUdevice))create)(&other, 0, device) == CUDA_SUCCESS);
  // Creating the context has made it current.
  DRIVER(cuCtxPopCurrent, &other);
  for (CUcontext context : {other, CUcontext()}) {
    DRIVER(cuCtxSetCurrent, context);
    nvshmem_int_p(data, 1 + me, next);
    nvshmem_free(nvshmem_malloc(8 << 20));
    nvshmemx_barrier_all_on_stream(stream);
    CHECK(nvshmem_int_g(data, me) == 1 + previous && current_context() == context);
  }
  DRIVER(cuCtxSetCurrent, ours);
}

__global__ void sum_in_team(nvshmem_team_t team, int *data) { nvshmemx_int_sum_reduce_block(team, data, data, 1); }

static size_t free_memory() {
  size_t free, total;
  settle();
  CUDA(cudaMemGetInfo(&free, &total));
  return nvshmem_barrier_all(), free;
}

// Each team gets its state on the GPU when it is made, whether that is before the first allocation or after.
void many_teams() {
  std::vector<nvshmem_team_t> teams(600);
  auto split = [&](size_t from, size_t to) {
    for (size_t i = from; i < to; i++) CHECK(!nvshmem_team_split_strided(WORLD, me % 2, 2, pes / 2, nullptr, 0, &teams[i]));
  };
  split(0, 40);
  int *data = make<int>(1);
  size_t before = free_memory();
  split(40, 600);
  CHECK(before - free_memory() > size_t(pes) * (100 << 20));
  for (size_t i : {0, 39, 40, 300, 599}) {
    nvshmem_int_p(data, 1, me);
    sum_in_team<<<1, 32, 0, stream>>>(teams[i], data);
    nvshmemx_int_sum_reduce_on_stream(teams[i], data, data, 1, stream);
    // Destroying a team waits for its collectives, and the next one takes over its state.
    nvshmem_team_destroy(teams[i]);
    split(i, i + 1);
    CHECK(nvshmem_int_g(data, me) == pes * pes / 4 && nvshmem_team_my_pe(teams[i]) == me / 2);
  }
}

__global__ void wait_for(uint64_t *flag) { nvshmem_signal_wait_until(flag, NVSHMEM_CMP_NE, 0); }

// PE 1 fails while PE 0 waits for it on the GPU. None of PE 0's own CUDA calls may then succeed.
void dead_peer() {
  uint64_t *data = make<uint64_t>(1), got;
  if (me == 1) usleep(300000), mark(), nvshmem_long_p((long *)data, 1, pes);
  if (getenv("IN_KERNEL")) wait_for<<<1, 1, 0, stream>>>(data);
  else nvshmemx_uint64_sum_reduce_on_stream(WORLD, data, data, 1, stream);
  bool failed = cudaStreamSynchronize(stream) && cudaDeviceSynchronize() && cudaMemcpy(&got, data, sizeof got, cudaMemcpyDefault);
  fputs(failed ? "CUDA reports an error\n" : "got a result\n", stderr);
  _exit(1);
}

// The first launch of `signal_all` waits for the stream that waits for it.
void lazy_load() {
  uint64_t *flags = make<uint64_t>(pes);
  cudaStream_t other;
  CUDA(cudaStreamCreateWithFlags(&other, cudaStreamNonBlocking));
  nvshmemx_signal_wait_until_on_stream(flags + next, NVSHMEM_CMP_EQ, 1, other);
  signal_all<<<1, 1, 0, stream>>>(flags);
  CHECK(cudaDeviceSynchronize() == cudaSuccess);
}

template <int> __global__ void first_launch() {}

// Queues `call`, for which the last PE is late, and then has the driver hold back all new work until it ends.
template <int ID, class Call> void hold_back(const int *result, Call call) {
  EACH(way, 3) {
    void *spare;
    CUDA(cudaMalloc(&spare, 4 << 20));
    settle();
    if (me == pes - 1) usleep(50000);
    call();
    if (way == 0) first_launch<ID><<<1, 1, 0, stream>>>();
    if (way == 1) read(result, 1 << 20);
    CUDA(cudaFree(spare));
  }
}

// Between nodes, a queued call gets past a kernel's first launch, a copy to pageable memory, and cudaFree.
void held_back() {
  size_t n = 600001, all = n * pes;
  int *source = make<int>(all), *dest = make<int>(2 * all);
  std::vector<int> mine(all);
  EACH(i, all) mine[i] = 8 * i + me;
  CUDA(cudaMemcpy(source, mine.data(), all * sizeof(int), cudaMemcpyDefault));
  auto expect = [&](size_t count, auto value, size_t stride = 1) {
    std::vector<int> got = read(dest, count * stride);
    EACH(i, count) CHECK(got[i * stride] == int(value(i)));
    CUDA(cudaMemsetAsync(dest, 0, 2 * all * sizeof(int), stream));
  };
  auto exchanged = [&](size_t i) { return 8 * (me * n + i % n) + i / n; };
  auto gathered = [&](size_t i) { return 8 * (i % n) + i / n; };
  std::vector<size_t> counts(pes, n);
  shmem_team_t world = SHMEM_TEAM_WORLD;

  hold_back<0>(dest, [&] { shmemx_sendrecv_on_stream(world, dest, n, previous, source + 1, n, next, stream); });
  expect(n, [&](size_t i) { return 8 * (i + 1) + previous; });
  hold_back<1>(dest, [&] { shmemx_gather_on_stream(world, dest, source, n, 0, stream); });
  expect(me ? 0 : all, gathered);
  hold_back<2>(dest, [&] { shmemx_scatter_on_stream(world, dest, source, n, pes - 1, stream); });
  expect(n, [&](size_t i) { return 8 * (me * n + i) + pes - 1; });
  hold_back<3>(dest, [&] { shmemx_alltoallv_on_stream(world, dest, all, counts.data(), source, all, counts.data(), stream); });
  expect(all, exchanged);
  hold_back<4>(dest, [&] { shmemx_alltoall_on_stream(world, dest, source, n, stream); });
  expect(all, exchanged);
  hold_back<5>(dest, [&] { shmemx_alltoalls_on_stream(world, dest, source, 2, 1, n, stream); });
  expect(all, exchanged, 2);
  hold_back<6>(dest, [&] { shmemx_collect_on_stream(world, dest, source, n, stream); });
  expect(all, gathered);
  hold_back<7>(dest, [&] { shmemx_max_reduce_on_stream(world, dest, source, all, stream); });
  expect(all, [&](size_t i) { return 8 * i + pes - 1; });
  hold_back<8>(dest, [&] { shmemx_sum_inscan_on_stream(world, dest, source, n, stream); });
  expect(n, [&](size_t i) { return 8 * i * (me + 1) + me * (me + 1) / 2; });
}

// A wait that is merely long gets no such warning.
void long_wait() {
  uint64_t *flag = make<uint64_t>(1);
  if (me == 1) sleep(5);
  nvshmemx_signal_op_on_stream(flag, 1, NVSHMEM_SIGNAL_SET, next, stream);
  nvshmemx_signal_wait_until_on_stream(flag, NVSHMEM_CMP_EQ, 1, stream);
  CHECK(read(flag, 1)[0] == 1);
}

// The threads that the driver starts for symheap take none of the program's signals.
int driver_threads() {
  shmem_init();
  CHECK(shmemg_malloc(8));
  sigset_t user;
  sigemptyset(&user), sigaddset(&user, SIGUSR1);
  CHECK(!pthread_sigmask(SIG_BLOCK, &user, nullptr) && !kill(getpid(), SIGUSR1));
  usleep(100000);
  CHECK(sigwaitinfo(&user, nullptr) == SIGUSR1);
  return shmem_finalize(), 0;
}

int main(int, char **argv) {
  if (!strcmp(argv[1], "driver_threads")) return driver_threads();
  return run_case(argv, {CASE(blocking_copies), CASE(own_memory), CASE(order_of_streams), CASE(full_grid), CASE(callers_context),
                         CASE(many_teams), CASE(dead_peer), CASE(lazy_load), CASE(held_back), CASE(long_wait)});
}
