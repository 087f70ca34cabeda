/* symheap's extensions: stream-ordered calls, reducescatter, 16-bit floats and more atomics. */
#ifndef SYMHEAP_SHMEMX_H
#define SYMHEAP_SHMEMX_H

#include "shmem.h"

/* The same type as cudaStream_t and CUstream. */
typedef struct CUstream_st *shmemx_stream_t;

/* Laid out as CUDA's __half and __nv_bfloat16. */
typedef struct { uint16_t bits; } shmemx_half_t;
typedef struct { uint16_t bits; } shmemx_bfloat16_t;

#define SHMEMX_TEAM_NODE SHMEM_TEAM_NODE

/* GENERATED */

#endif
