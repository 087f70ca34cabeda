// A parity kernel is a kernel of the Rust tests, rewritten on nvshmem.h. It has the same entry point and
// parameters, so the Rust tests can launch it and check what it logs.
#include <nvshmem.h>

#define DEVICE __device__ __forceinline__
#define EACH(i, count) for (size_t i = 0; i < (count); i++)
// Only Rust kernels use the first word of the parameter.
#define PARITY_KERNEL(name, Params) extern "C" __global__ void __launch_bounds__(1024) name##_kernel(const __grid_constant__ Launch<Params> launch)

template <class Params> struct Launch {
  uint64_t handle;
  Params params;
};

template <class T> struct View {
  T *at;
  size_t len;
  DEVICE T &operator[](size_t i) const { return at[i]; }
};

struct Team {
  uint32_t start, stride, size, rank, state, mixed;

  // The tests publish a kernel's teams under the handles from 256 on.
  DEVICE nvshmem_team_t published(int position) const { return size ? 256 + position : NVSHMEM_TEAM_INVALID; }
  DEVICE nvshmem_team_t handle() const { return size == nvshmem_n_pes() && !start && stride == 1 ? NVSHMEM_TEAM_WORLD : published(0); }
};

enum Scope { Thread, Warp, Block };

// nvshmem_NAME, or its form for a warp or a block.
#define AT_SCOPE(scope, name, ...) \
  ((scope) == Thread ? nvshmem_##name(__VA_ARGS__) : (scope) == Warp ? nvshmemx_##name##_warp(__VA_ARGS__) : nvshmemx_##name##_block(__VA_ARGS__))

DEVICE unsigned thread_rank() { return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z); }
DEVICE unsigned block_size() { return blockDim.x * blockDim.y * blockDim.z; }

// The caller's threads at a scope.
struct Group {
  Scope scope;

  // NVSHMEM has no grid-scoped calls, so the grid's first block makes them.
  DEVICE explicit Group(size_t code) : scope(code < Block ? Scope(code) : Block) {}
  DEVICE unsigned rank() const { return scope == Thread ? 0 : scope == Warp ? thread_rank() % 32 : thread_rank(); }
  DEVICE unsigned size() const { return scope == Thread ? 1 : scope == Warp ? min(32, block_size() - thread_rank() / 32 * 32) : block_size(); }
  DEVICE void join() const {
    if (scope == Warp) __syncwarp();
    if (scope == Block) __syncthreads();
  }
};

DEVICE void lag(uint64_t microseconds) {
  auto now = [] {
    uint64_t nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
    return nanoseconds;
  };
  for (uint64_t end = now() + 1000 * microseconds; now() < end;) {}
}

DEVICE int next_pe() { return (nvshmem_my_pe() + 1) % nvshmem_n_pes(); }
