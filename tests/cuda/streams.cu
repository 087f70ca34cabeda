// Stream-ordered calls. Kernels make the input and count wrong results, so the host seldom waits.
#include <shmem.h>
#include <unistd.h>

#include "check.h"

constexpr nvshmem_team_t WORLD = NVSHMEM_TEAM_WORLD;

// The values are small, so that a sum of 8 is exact in every type.
__host__ __device__ int pattern(int round, int pe, size_t i) { return (i * 7 + i / 1000 + pe * 13 + round * 5) % 31; }

template <class T> __global__ void fill(T *data, size_t count, const int *round) {
  SHARE(i, count) data[i] = T(pattern(*round, nvshmem_my_pe(), i));
}

__global__ void advance(int *round) { ++*round; }

enum Call { Sum, Max, Scatter, Broadcast, Fcollect, Alltoall };

// Adds to tally[0] for each wrong element of a call's result, and to tally[1] once.
template <class T> __global__ void verify(Call call, const T *result, size_t count, const int *round, int *tally) {
  int me = nvshmem_my_pe(), pes = nvshmem_n_pes();
  SHARE(i, call >= Fcollect ? pes * count : count) {
    int expected = 0;
    if (call == Broadcast) expected = pattern(*round, pes - 1, i);
    else if (call >= Fcollect) expected = pattern(*round, i / count, (call == Alltoall) * me * count + i % count);
    else EACH(pe, pes) {
      int value = pattern(*round, pe, (call == Scatter) * me * count + i);
      expected = call == Max ? max(expected, value) : expected + value;
    }
    if (result[i] != T(expected)) atomicAdd(tally, 1);
    if (i == 0) atomicAdd(tally + 1, 1);
  }
}

// Buffers for calls on up to `most` elements a PE, and the count of the calls that were checked.
template <class T> struct Bench {
  T *dst, *src;
  int *round, *tally;

  explicit Bench(size_t most) : dst(make<T>(most * pes + 9)), src(make<T>(most * pes + 9)), round(make<int>(3)), tally(round + 1) {}
  void enqueue(Call call, size_t count, cudaStream_t on, bool in_place = false, int shift = 0);
  void expect(int calls) {
    settle();
    CHECK(read(tally, 2) == std::vector<int>({0, calls}));
  }
};

#define CALLS(T, name) \
  void collective(Call call, T *dst, const T *src, size_t count, cudaStream_t on) { \
    if (call == Sum) nvshmemx_##name##_sum_reduce_on_stream(WORLD, dst, src, count, on); \
    if (call == Max) nvshmemx_##name##_max_reduce_on_stream(WORLD, dst, src, count, on); \
    if (call == Scatter) nvshmemx_##name##_sum_reducescatter_on_stream(WORLD, dst, src, count, on); \
    if (call == Broadcast) nvshmemx_##name##_broadcast_on_stream(WORLD, dst, src, count, pes - 1, on); \
    if (call == Fcollect) nvshmemx_##name##_fcollect_on_stream(WORLD, dst, src, count, on); \
    if (call == Alltoall) nvshmemx_##name##_alltoall_on_stream(WORLD, dst, src, count, on); \
  }
CALLS(float, float) CALLS(double, double) CALLS(__half, half) CALLS(__nv_bfloat16, bfloat16) CALLS(int, int) CALLS(unsigned char, uchar)

template <class T> void Bench<T>::enqueue(Call call, size_t count, cudaStream_t on, bool in_place, int shift) {
  T *from = src + shift, *to = in_place ? from : dst + shift;
  advance<<<1, 1, 0, on>>>(round);
  fill<<<16, 256, 0, on>>>(from, call == Scatter || call == Alltoall ? count * pes : count, round);
  collective(call, to, from, count, on);
  verify<<<16, 256, 0, on>>>(call, to, count, round, tally);
}

// Sizes go from one block to the whole GPU, with ragged ends, misaligned and in place.
template <class T> void sizes_of() {
  Bench<T> bench((9 << 20) / sizeof(T));
  int calls = 0;
  for (size_t bytes : {8, 1000, 4096, 70008, 500000, 1 << 20, (2 << 20) + 24, 9 << 20})
    for (Call call : {Sum, Max, Scatter, Broadcast, Fcollect, Alltoall})
      for (int form = 0; form < (call <= Broadcast ? 3 : 2); form++, calls++) bench.enqueue(call, bytes / sizeof(T), stream, form == 2, form == 1);
  bench.expect(calls);
}

void sizes() { sizes_of<float>(), sizes_of<__half>(), sizes_of<__nv_bfloat16>(), sizes_of<double>(), sizes_of<int>(), sizes_of<unsigned char>(); }

// Each replay has new input, and eager calls on the same team come between them.
void graphs() {
  Bench<float> bench(3 << 20);
  uint64_t *signal = make<uint64_t>(1);
  cudaGraph_t graph;
  cudaGraphExec_t replay;
  CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  for (Call call : {Sum, Scatter, Broadcast, Fcollect, Alltoall}) bench.enqueue(call, call == Scatter ? 3 : 5000, stream);
  bench.enqueue(Sum, 3 << 20, stream, true);
  nvshmemx_signal_op_on_stream(signal, 1, NVSHMEM_SIGNAL_ADD, next, stream);
  nvshmemx_barrier_all_on_stream(stream);
  CUDA(cudaStreamEndCapture(stream, &graph));
  CUDA(cudaGraphInstantiate(&replay, graph));
  int calls = 0;
  EACH(round, 1000) {
    CUDA(cudaGraphLaunch(replay, stream));
    calls += 6;
    for (size_t eager = 0; eager < round % 3; eager++, calls++) bench.enqueue(Call((round / 3 + eager) % 6), 100 + round, stream);
    if (round % 100 == me) usleep(2000);
    if (round % 250 == 0) nvshmem_barrier_all();
  }
  bench.expect(calls);
  CHECK(read(signal, 1)[0] == 1000);
}

// One team's collectives on two streams, with nothing to order them.
void two_streams() {
  Bench<int> first(50000), second(50000);
  cudaStream_t other;
  CUDA(cudaStreamCreateWithFlags(&other, cudaStreamNonBlocking));
  // Under lazy loading a kernel's first launch waits for the running ones.
  first.enqueue(Sum, 1, stream), settle();
  EACH(round, 300) {
    first.enqueue(Call(round % 6), 1 + round * 100, stream);
    second.enqueue(Call(round / 6 % 6), 50000 - round * 100, other);
  }
  CUDA(cudaStreamSynchronize(other));
  first.expect(301), second.expect(300);
}

__global__ void await(uint64_t *started, uint64_t *signal, const int *data, int *seen) {
  nvshmemx_signal_op(started, 1, NVSHMEM_SIGNAL_SET, nvshmem_my_pe());
  nvshmem_signal_wait_until(signal, NVSHMEM_CMP_EQ, 2);
  *seen = data[0] + data[1];
}

// The process's first stream calls are those that a running kernel waits for.
void first_call() {
  uint64_t *signal = make<uint64_t>(1);
  int *data = make<int>(4), own = 1 + me;
  volatile uint64_t *started = (uint64_t *)shmem_calloc(1, 8);
  cudaStream_t other;
  CUDA(cudaStreamCreateWithFlags(&other, cudaStreamNonBlocking));
  CUDA(cudaMemcpy(data + 2, &own, sizeof own, cudaMemcpyHostToDevice));
  CUDA(cudaDeviceSynchronize());
  await<<<1, 1, 0, stream>>>((uint64_t *)started, signal, data, data + 3);
  while (!*started) {}
  nvshmem_sync_all();
  nvshmemx_int_sum_reduce_on_stream(WORLD, data, data + 2, 1, other);
  nvshmemx_int_put_signal_on_stream(data + 1, data + 2, 1, signal, 1, NVSHMEM_SIGNAL_ADD, next, other);
  nvshmemx_signal_wait_until_on_stream(signal, NVSHMEM_CMP_GE, 1, other);
  nvshmemx_signal_op_on_stream(signal, 1, NVSHMEM_SIGNAL_ADD, me, other);
  CHECK(read(data + 3, 1)[0] == pes * (pes + 1) / 2 + 1 + previous);
}

void one_sided() {
  long *data = make<long>(64), *flags = data + 60;
  int *status = make<int>(2);
  EACH(i, 8) nvshmemx_long_p_on_stream(data + i, 100 * me + i, next, stream);
  nvshmemx_barrier_on_stream(WORLD, stream);
  CHECK(nvshmemx_long_g_on_stream(data + 7, next, stream) == 100 * me + 7);
  nvshmemx_long_iput_on_stream(data + 10, data, 3, 2, 4, next, stream);
  nvshmemx_iget64_on_stream(data + 30, data + 1, 2, 3, 3, next, stream);
  nvshmemx_quiet_on_stream(stream);
  EACH(i, 2) nvshmemx_long_p_on_stream(flags + i, 5, next, stream);
  nvshmemx_long_wait_until_all_on_stream(flags, 2, status, NVSHMEM_CMP_EQ, 5, stream);
  std::vector<long> got = read(data, 40);
  EACH(i, 4) CHECK(got[10 + 3 * i] == 100 * ((previous + pes - 1) % pes) + 2 * i && got[11 + 3 * i] == 0);
  EACH(i, 3) CHECK(got[30 + 2 * i] == 100 * me + 1 + 3 * i && got[31 + 2 * i] == 0);
}

__global__ void put_in_one_block(int *dst, const int *src, size_t count, int pe) { nvshmemx_int_put_block(dst, src, count, pe); }

// Transfers of more than 4 GiB: on a stream, in a block, and in a reduction.
void past_4gib() {
  size_t count = (1 << 30) + 1001;
  int *dst = make<int>(count), *src = make<int>(count), *round = make<int>(3);
  CHECK(dst && src && pes == 2);
  for (int way = 0; way < 3; way++) {
    advance<<<1, 1, 0, stream>>>(round);
    fill<<<200, 512, 0, stream>>>(src, count, round);
    // PE 1 sends to both, as in a broadcast.
    if (me == 1) EACH(pe, 2) {
      if (way == 0) nvshmemx_int_put_on_stream(dst, src, count, pe, stream);
      if (way == 1) put_in_one_block<<<1, 1024, 0, stream>>>(dst, src, count, pe);
    }
    if (way == 2) collective(Sum, dst, src, count, stream);
    nvshmemx_barrier_all_on_stream(stream);
    verify<<<200, 512, 0, stream>>>(way == 2 ? Sum : Broadcast, dst, count, round, round + 1);
    settle();
  }
  CHECK(read(round + 1, 2) == std::vector<int>({0, 3}));
}

int main(int, char **argv) {
  return run_case(argv, {CASE(sizes), CASE(graphs), CASE(two_streams), CASE(first_call), CASE(one_sided), CASE(past_4gib)});
}
