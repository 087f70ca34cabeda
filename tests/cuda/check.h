// What the CUDA C++ tests share. A program has several cases, and its argument picks one.
#include <nvshmem.h>

#include <initializer_list>
#include <vector>

#include "../c/common.h"

static cudaStream_t stream;

#define CUDA(call) CHECK((call) == cudaSuccess)
#define EACH(i, count) for (size_t i = 0; i < size_t(count); i++)
// Distributes the indices below `count` over the grid's threads.
#define SHARE(i, count) for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < size_t(count); i += gridDim.x * blockDim.x)
#define CASE(name) {#name, name}
// Calls the driver, which the tests do not link with. Only the first look-up may change the current context.
#define DRIVER(name, ...) \
  do { \
    static void *function; \
    if (!function) CUDA(cudaGetDriverEntryPointByVersion(#name, &function, 12000, cudaEnableDefault)); \
    CHECK(((decltype(&name))function)(__VA_ARGS__) == CUDA_SUCCESS); \
  } while (0)

template <class T> T *make(size_t count) { return (T *)nvshmem_calloc(count, sizeof(T)); }

// Waits for the stream of each PE.
inline void settle() {
  CUDA(cudaGetLastError());
  CUDA(cudaStreamSynchronize(stream));
  nvshmem_barrier_all();
}

template <class T> std::vector<T> read(const T *from, size_t count) {
  std::vector<T> values(count);
  CUDA(cudaMemcpyAsync(values.data(), from, count * sizeof(T), cudaMemcpyDefault, stream));
  CUDA(cudaStreamSynchronize(stream));
  return values;
}

struct Case {
  const char *name;
  void (*run)();
};

inline int run_case(char **argv, std::initializer_list<Case> cases) {
  CHECK(nvshmemx_init_status() == NVSHMEM_STATUS_NOT_INITIALIZED);
  nvshmem_init();
  join_ring(nvshmem_my_pe(), nvshmem_n_pes());
  int gpus;
  CUDA(cudaGetDeviceCount(&gpus));
  CUDA(cudaSetDevice(nvshmem_team_my_pe(NVSHMEMX_TEAM_NODE) % gpus));
  CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  for (Case one : cases) {
    if (!argv[1] || strcmp(argv[1], one.name)) continue;
    one.run();
    settle();
    nvshmem_finalize();
    return 0;
  }
  return fputs("there is no such case\n", stderr), 2;
}
