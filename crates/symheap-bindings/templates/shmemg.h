/* The interface of the draft OpenSHMEM specification for GPUs. */
#ifndef SYMHEAP_SHMEMG_H
#define SYMHEAP_SHMEMG_H

#include "shmem.h"

#define SHMEM_DEVICE_TEAM_WORLD SHMEM_TEAM_GPU
#define SHMEM_DEVICE_TEAM_SHARED SHMEM_TEAM_GPU_SHARED
#define SHMEM_DEVICE_CTX_DEFAULT SHMEM_CTX_DEFAULT

/* GENERATED */

#ifdef __CUDACC__
#define SHMEMG_DEVICE __device__
#include "symheap/shmemg_kernels.h"
#else
#define SHMEMG_DEVICE
#endif

#endif
