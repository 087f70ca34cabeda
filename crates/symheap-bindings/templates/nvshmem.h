/* NVSHMEM's interface, on symheap. The typed functions are generated from symheap's table of calls.
   None is a symbol of the library, so that a process can have NVSHMEM itself too. */
#ifndef SYMHEAP_NVSHMEM_H
#define SYMHEAP_NVSHMEM_H
#ifndef __CUDACC_RTC__
#pragma GCC system_header
#endif

#include "symheap/nvshmem_types.h"

#ifndef __CUDACC_RTC__
/* Programs rely on NVSHMEM's header to include these. */
#include <assert.h>
#include <ctype.h>
#include <errno.h>
#include <float.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#endif

/* Most host calls work without CUDA's headers. */
#if !defined(__CUDACC_RTC__) && __has_include(<cuda_runtime.h>)
#define SYMHEAP_HAS_CUDA 1
#include <cuda.h>
#include <cuda_runtime.h>
#else
#define SYMHEAP_HAS_CUDA 0
typedef struct CUstream_st *cudaStream_t;
#endif
#if defined(__cplusplus) && __has_include(<cuda_bf16.h>)
#define SYMHEAP_HAS_HALVES 1
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#else
#define SYMHEAP_HAS_HALVES 0
#endif

/* CUDA C++ programs rely on it to include these too. */
#if defined(__CUDACC__) && !defined(__CUDACC_RTC__)
#include <algorithm>
#include <chrono>
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cuda/std/climits>
#include <cuda/std/cstdint>
#include <cuda/std/type_traits>
#include <string>
#include <type_traits>
#endif

#ifdef __cplusplus
#define SYMHEAP_HOST_INLINE inline
extern "C++" {
#else
#define SYMHEAP_HOST_INLINE static inline
#endif

#include "symheap/device.h"

/* SYMHEAP_HOST declares a host function of the library. SYMHEAP_BOTH declares one that kernels can call too. */
#ifdef __CUDACC_RTC__
#define SYMHEAP_HOST(signature, name)
#define SYMHEAP_BOTH(signature, name, ...) SYMHEAP_KERNEL(signature, __VA_ARGS__)
#define SYMHEAP_INLINE_BOTH SYMHEAP_DEVICE
#else
#define SYMHEAP_HOST(signature, name) signature __asm__("symheap_" #name);
#ifdef __CUDA_ARCH__
#define SYMHEAP_BOTH(signature, name, ...) __host__ SYMHEAP_KERNEL(signature, __VA_ARGS__)
#elif defined(__CUDACC__)
#define SYMHEAP_BOTH(signature, name, ...) __host__ __device__ SYMHEAP_HOST(signature, name)
#else
#define SYMHEAP_BOTH(signature, name, ...) SYMHEAP_HOST(signature, name)
#endif
#ifdef __CUDACC__
#define SYMHEAP_INLINE_BOTH __host__ SYMHEAP_DEVICE
#else
#define SYMHEAP_INLINE_BOTH SYMHEAP_HOST_INLINE
#endif
#endif

/* GENERATED */

#define nvshmem_sync nvshmem_team_sync

SYMHEAP_INLINE_BOTH void nvshmem_info_get_version(int *major, int *minor) { *major = NVSHMEM_MAJOR_VERSION, *minor = NVSHMEM_MINOR_VERSION; }

SYMHEAP_INLINE_BOTH void nvshmem_info_get_name(char *name) {
  for (const char *from = NVSHMEM_VENDOR_STRING; (*name++ = *from++);) {}
}

SYMHEAP_INLINE_BOTH void nvshmemx_vendor_get_version_info(int *major, int *minor, int *patch) {
  *major = NVSHMEM_VENDOR_MAJOR_VERSION, *minor = NVSHMEM_VENDOR_MINOR_VERSION, *patch = NVSHMEM_VENDOR_PATCH_VERSION;
}

/* No team has a multicast address. */
SYMHEAP_INLINE_BOTH void *nvshmemx_mc_ptr(nvshmem_team_t team, const void *ptr) { return 0; }

/* MAXLOC: for each element, the pair with the greatest x. Ties go to the least y. */
SYMHEAP_KERNEL(int nvshmemx_double2_maxloc_reduce_block(nvshmem_team_t team, double2 *dest, const double2 *source, size_t nreduce),
  for (size_t i = 0; i < nreduce; i++) {
    __syncthreads();
    double2 own = source[i];
    nvshmemx_double_max_reduce_block(team, &dest[i].x, &source[i].x, 1);
    /* The losers contribute a NaN, which the min reduction ignores. */
    if (symheap::thread_in_block() == 0) dest[i].y = own.x == dest[i].x ? own.y : symheap::element<double>(~0ull);
    nvshmemx_double_min_reduce_block(team, &dest[i].y, &dest[i].y, 1);
  }
  return 0;
)

#ifndef __CUDACC_RTC__
#include "symheap/nvshmem_host.h"
#endif

#ifdef __cplusplus
}
#endif
#endif
