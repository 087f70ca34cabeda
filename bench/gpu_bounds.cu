// What bounds the collectives, with no library, and what other instructions would gain. Blocks on
// different multiprocessors stand for PEs. Build: nvcc -O3 -std=c++17 -arch=sm_90 gpu_bounds.cu
#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <vector>

constexpr int PES = 8, BLOCK = 512, PART = 256 << 10, STAGE = 8 << 10, STAGES = 5;

// Keeps a stream busy. The clock bounds it, so that it ends by itself.
__global__ void idle(long long cycles) {
  for (long long began = clock64(); clock64() - began < cycles;) __nanosleep(1000);
}

template <bool FENCED> __global__ void barrier(uint64_t *flags, int iters) {
  for (uint64_t i = 1, seen; i <= iters; i++) {
    if (FENCED) asm volatile("fence.release.sys;" ::: "memory");
    asm volatile("st.relaxed.sys.u64 [%0], %1;" ::"l"(flags + 16 * threadIdx.x + blockIdx.x), "l"(i) : "memory");
    do asm volatile("ld.relaxed.sys.u64 %0, [%1];" : "=l"(seen) : "l"(flags + 16 * blockIdx.x + threadIdx.x) : "memory");
    while (seen < i);
    __syncthreads();
  }
}

// Each block sends 4 KiB to every block. A packet is two words of 4 bytes and a flag each, or one of 12 and a flag.
template <bool SCALAR> __global__ void packets(uint64_t *scratch, int iters) {
  const bool has_one = threadIdx.x * (SCALAR ? 12 : 8) < 4096;
  for (uint64_t i = 1; i <= iters; i++) {
    auto packet = [&](int to, int from) { return scratch + 2 * (((i % 2 * PES + to) * PES + from) * BLOCK + threadIdx.x); };
    for (int pe = 0; has_one && pe < PES; pe++) {
      if (SCALAR) asm volatile("{ .reg .b128 p; mov.b128 p, {%1, %1}; st.relaxed.sys.b128 [%0], p; }" ::"l"(packet(pe, blockIdx.x)), "l"(i) : "memory");
      else asm volatile("st.relaxed.sys.v2.u64 [%0], {%1, %1};" ::"l"(packet(pe, blockIdx.x)), "l"(i) : "memory");
    }
    for (bool is_stale = has_one; is_stale;) {
      uint64_t low[PES], high[PES];
      for (int pe = 0; pe < PES; pe++) {
        if (SCALAR) asm volatile("{ .reg .b128 p; ld.relaxed.sys.b128 p, [%2]; mov.b128 {%0, %1}, p; }" : "=l"(low[pe]), "=l"(high[pe]) : "l"(packet(blockIdx.x, pe)) : "memory");
        else asm volatile("ld.relaxed.sys.v2.u64 {%0, %1}, [%2];" : "=l"(low[pe]), "=l"(high[pe]) : "l"(packet(blockIdx.x, pe)) : "memory");
      }
      is_stale = false;
      for (int pe = 0; pe < PES; pe++) is_stale |= high[pe] != i || (!SCALAR && low[pe] != i);
    }
    __syncthreads();
  }
}

__global__ void stores(uint4 *dst, int iters) {
  for (unsigned it = 0; it < iters; it++)
    for (int i = threadIdx.x; i < PART / sizeof(uint4); i += BLOCK) __stcg(dst + i, make_uint4(it, it, it, it));
}

// One thread has the copy engine write each stage of shared memory, after filling it if `LOADS`.
template <bool LOADS> __global__ void bulk(char *dst, const char *src, int iters) {
  __shared__ alignas(128) char stages[STAGES][STAGE];
  __shared__ uint64_t arrivals[STAGES];
  auto shared = [](void *at) { return unsigned(__cvta_generic_to_shared(at)); };
  for (auto &arrival : arrivals) asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.proxy.async;" ::"r"(shared(&arrival)) : "memory");
  auto load = [&](int step) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%2], %3; cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %3, [%2];"
                 ::"r"(shared(stages[step % STAGES])), "l"(src + step * STAGE % PART), "r"(shared(&arrivals[step % STAGES])), "n"(STAGE) : "memory");
  };
  const int steps = iters * (PART / STAGE);
  for (int step = 0; LOADS && step < STAGES - 1; step++) load(step);
  for (int step = 0; step < steps; step++) {
    for (unsigned is_full = !LOADS; !is_full;)
      asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                   : "=r"(is_full) : "r"(shared(&arrivals[step % STAGES])), "r"(step / STAGES % 2) : "memory");
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2; cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 1;"
                 ::"l"(dst + step * STAGE % PART), "r"(shared(stages[step % STAGES])), "n"(STAGE) : "memory");
    if (LOADS && step + STAGES - 1 < steps) load(step + STAGES - 1);
  }
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

static char *memory;
static cudaStream_t streams[PES];

// Times `launch` while an event waits behind a running kernel in `others` further streams.
template <class Launch> static void row(const char *name, int iters, int others, Launch launch) {
  cudaEvent_t start, stops[PES];
  cudaEventCreate(&start);
  for (auto &stop : stops) cudaEventCreate(&stop);
  std::vector<double> samples;
  for (int run = 0; run < 7; run++) {
    cudaMemset(memory, 0, 8 * PART);
    cudaDeviceSynchronize();
    for (int i = 1; i <= others; i++) idle<<<1, 1, 0, streams[i]>>>(20'000'000), cudaEventRecord(stops[i], streams[i]);
    cudaEventRecord(start, streams[0]);
    launch(iters);
    cudaEventRecord(stops[0], streams[0]);
    if (cudaDeviceSynchronize() != cudaSuccess || cudaGetLastError() != cudaSuccess) exit(2);
    float ms;
    cudaEventElapsedTime(&ms, start, stops[0]);
    samples.push_back(1e3 * ms / iters);
  }
  std::sort(samples.begin(), samples.end());
  printf("%s\t%.3f\tus\n", name, samples[3]);
}

int main() {
  if (cudaMalloc(&memory, 8 * PART)) return 2;
  for (auto &stream : streams) cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
  cudaStream_t stream = streams[0];
  uint64_t *words = (uint64_t *)memory;
  auto fenced = [&](int n) { barrier<true><<<PES, PES, 0, stream>>>(words, n); };
  auto unfenced = [&](int n) { barrier<false><<<PES, PES, 0, stream>>>(words, n); };
  row("barrier_8_fenced", 1000, 0, fenced);
  row("barrier_8_fenced_8_events", 1000, PES - 1, fenced);
  row("barrier_8_unfenced", 1000, 0, unfenced);
  row("barrier_8_unfenced_8_events", 1000, PES - 1, unfenced);
  row("packets_4096B_two_words", 1000, 0, [&](int n) { packets<false><<<PES, BLOCK, 0, stream>>>(words, n); });
  row("packets_4096B_b128", 1000, 0, [&](int n) { packets<true><<<PES, BLOCK, 0, stream>>>(words, n); });
  row("one_block_stores_262144B", 100, 0, [&](int n) { stores<<<1, BLOCK, 0, stream>>>((uint4 *)memory, n); });
  row("one_block_bulk_stores_262144B", 100, 0, [&](int n) { bulk<false><<<1, 1, 0, stream>>>(memory, nullptr, n); });
  row("one_block_bulk_copy_262144B", 100, 0, [&](int n) { bulk<true><<<1, 1, 0, stream>>>(memory, memory + PART, n); });
}
