/* The spellings of the draft specification for GPUs. */
#ifndef SYMHEAP_SHMEMG_H
#define SYMHEAP_SHMEMG_H

#include "shmem.h"

#define SHMEM_DEVICE_TEAM_WORLD SHMEM_TEAM_GPU
#define SHMEM_DEVICE_TEAM_SHARED SHMEM_TEAM_GPU_SHARED
#define SHMEM_DEVICE_CTX_DEFAULT SHMEM_CTX_DEFAULT

/* GENERATED */

#endif
