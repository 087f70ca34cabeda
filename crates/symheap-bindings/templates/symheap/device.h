/* Support code for the calls from kernels. Programs must not include it directly. */
#pragma once
#ifndef __CUDACC_RTC__
#pragma GCC system_header
#endif

#ifdef __CUDACC__
#define SYMHEAP_DEVICE __device__ __forceinline__
#endif

#ifdef __CUDA_ARCH__
/* A function for kernels, and its body. */
#define SYMHEAP_KERNEL(signature, ...) SYMHEAP_DEVICE signature { __VA_ARGS__ }

namespace symheap {
/* An operand of a device intrinsic: an address or an integer. */
struct word {
  unsigned long long bits;
  SYMHEAP_DEVICE word(unsigned long long integer) : bits(integer) {}
  template <class T> SYMHEAP_DEVICE word(T *address) : bits((unsigned long long)address) {}
};

/* An element is passed in the low bytes of a 64-bit word. */
template <class T> SYMHEAP_DEVICE unsigned long long bits(T element) {
  unsigned long long all = 0;
  memcpy(&all, &element, sizeof element);
  return all;
}

template <class T> SYMHEAP_DEVICE T element(unsigned long long all) {
  T low;
  memcpy((void *)&low, &all, sizeof low);
  return low;
}

SYMHEAP_DEVICE unsigned thread_in_block() { return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z); }

/* The first thread of the warp (scope 1) or block (2) makes `call`, and all get its result. */
template <class Call> SYMHEAP_DEVICE unsigned long long by_leader(int scope, Call call) {
  if (scope == 1) {
    unsigned long long own = thread_in_block() % 32 == 0 ? call() : 0;
    __syncwarp();
    return __shfl_sync(~0u, own, 0);
  }
  __shared__ unsigned long long passed;
  if (thread_in_block() == 0) passed = call();
  __syncthreads();
  unsigned long long result = passed;
  __syncthreads();
  return result;
}
}

#include "intrinsics.h"
#elif defined(__CUDACC__)
/* The host pass of a compilation does not need the bodies, which would take most of its time. */
#define SYMHEAP_KERNEL(signature, ...) __device__ signature;
#else
#define SYMHEAP_KERNEL(signature, ...)
#endif
