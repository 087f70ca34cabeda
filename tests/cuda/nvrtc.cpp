// Compiles a kernel at run time with the given include folders, and runs it if there is a GPU.
#include <nvrtc.h>

#include "check.h"

static const char source[] = R"(
#include <nvshmem.h>
#include <shmemg.h>
extern "C" __global__ void total(float *data) {
  data[threadIdx.x] = nvshmem_my_pe() + shmemg_n_pes() * threadIdx.x;
  nvshmemx_float_sum_reduce_block(NVSHMEM_TEAM_WORLD, data, data, blockDim.x);
})";
static std::vector<char> code;

static void run() {
  cudaLibrary_t library;
  cudaKernel_t kernel;
  float *data = make<float>(50);
  void *args[] = {&data};
  CUDA(cudaLibraryLoadData(&library, code.data(), NULL, NULL, 0, NULL, NULL, 0));
  CUDA(cudaLibraryGetKernel(&kernel, library, "total"));
  CHECK(!nvshmemx_culibrary_init(library) && !nvshmemx_collective_launch(kernel, 1, 50, args, 0, stream));
  std::vector<float> sums = read(data, 50);
  EACH(i, 50) CHECK(sums[i] == pes * (pes - 1) / 2 + pes * pes * i);
}

// nvrtc compile|run OPTION...
int main(int argc, char **argv) {
  nvrtcProgram program;
  size_t size;
  CHECK(!nvrtcCreateProgram(&program, source, "total.cu", 0, NULL, NULL));
  nvrtcResult result = nvrtcCompileProgram(program, argc - 2, argv + 2);
  CHECK(!nvrtcGetProgramLogSize(program, &size));
  std::vector<char> log(size);
  CHECK(!nvrtcGetProgramLog(program, log.data()));
  fputs(log.data(), stderr);
  CHECK(!result && !nvrtcGetCUBINSize(program, &size) && size);
  code.resize(size);
  CHECK(!nvrtcGetCUBIN(program, code.data()));
  return strcmp(argv[1], "compile") ? run_case(argv, {CASE(run)}) : 0;
}
