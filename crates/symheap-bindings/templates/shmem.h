/* OpenSHMEM 1.6 with memory spaces. The functions are generated from symheap's table of calls. */
#ifndef SYMHEAP_SHMEM_H
#define SYMHEAP_SHMEM_H

#include "symheap/integers.h"

#define SHMEM_MAJOR_VERSION 1
#define SHMEM_MINOR_VERSION 6
#define SHMEM_MAX_NAME_LEN 256
#define SHMEM_VENDOR_STRING "symheap"

#define SHMEM_THREAD_SINGLE 0
#define SHMEM_THREAD_FUNNELED 1
#define SHMEM_THREAD_SERIALIZED 2
#define SHMEM_THREAD_MULTIPLE 3
/* Combined with a thread level, either of these opens the GPUs during initialization. */
#define SHMEM_DEVICE_HOST_INIT (1 << 8)
#define SHMEM_DEVICE_KERNEL_INIT (1 << 9)

#define SHMEM_CMP_EQ 0
#define SHMEM_CMP_NE 1
#define SHMEM_CMP_GT 2
#define SHMEM_CMP_LE 3
#define SHMEM_CMP_LT 4
#define SHMEM_CMP_GE 5
#define SHMEM_CMP_SENTINEL 0x7fffffff
#define SHMEM_SIGNAL_SET 9
#define SHMEM_SIGNAL_ADD 10

#define SHMEM_MALLOC_ATOMICS_REMOTE 1L
#define SHMEM_MALLOC_SIGNAL_REMOTE 2L
/* With either of these hints, the block is allocated in the device space. */
#define SHMEM_DEVICE_MALLOC_HOST_INIT (1L << 8)
#define SHMEM_DEVICE_MALLOC_KERNEL_INIT (1L << 9)

#ifdef SHMEM4PY
typedef struct symheap_team *shmem_team_t;
#define SYMHEAP_TEAM(number) ((shmem_team_t)(uintptr_t)(unsigned)(number))
#else
typedef int shmem_team_t;
#define SYMHEAP_TEAM(number) (number)
#endif
typedef struct { int num_contexts; } shmem_team_config_t;
#define SHMEM_TEAM_NUM_CONTEXTS 1L
#define SHMEM_TEAM_INVALID SYMHEAP_TEAM(-1)
#define SHMEM_TEAM_WORLD SYMHEAP_TEAM(0)
#define SHMEM_TEAM_SHARED SYMHEAP_TEAM(1)
#define SHMEM_TEAM_NODE 2
#define SHMEM_TEAM_SAME_MYPE_NODE 3
#define SHMEM_TEAM_SAME_GPU 4
#define SHMEM_TEAM_GPU_LEADERS 5
#define SHMEM_TEAM_GPU 16
#define SHMEM_TEAM_GPU_SHARED 17
#define SHMEM_TEAM_GPU_ATOMIC 18

typedef struct symheap_ctx *shmem_ctx_t;
#define SHMEM_CTX_INVALID ((shmem_ctx_t)0)
#define SHMEM_CTX_DEFAULT ((shmem_ctx_t)1)
#define SHMEM_CTX_SERIALIZED 1L
#define SHMEM_CTX_PRIVATE 2L
#define SHMEM_CTX_NOSTORE 4L
#define SHMEM_DEVICE_CTX (1L << 10)
typedef struct { size_t total_ops; } shmem_ctx_session_config_t;
#define SHMEM_CTX_SESSION_TOTAL_OPS 1L
#define SHMEM_CTX_SESSION_BATCH 1L

typedef int shmem_space_t;
#define SHMEM_SPACE_INVALID (-1)
#define SHMEM_SPACE_DEFAULT 0
#define SHMEM_SPACE_DEVICE 1
typedef enum { SHMEM_DEVICE_CPU, SHMEM_DEVICE_GPU } shmem_device_type_t;
typedef struct { shmem_device_type_t device_type; size_t size; long flags; } shmem_space_config_t;
#define SHMEM_SPACE_FLAG_DEFAULT 0L
#define SHMEM_SPACE_FLAG_NUMA_NODE(node) (((long)(node) + 1) << 8)
typedef uint64_t shmem_space_cap_t;
#define SHMEM_SPACE_CAP_RMA 1
#define SHMEM_SPACE_CAP_COLLECTIVES 2
#define SHMEM_SPACE_CAP_ATOMICS 4
#define SHMEM_SPACE_CAP_DIRECT_ACCESS 8
#define SHMEM_SPACE_CAP_WORLD_ACCESS 16
#define SHMEM_SPACE_CAP_IDENT_ADDR 32

/* Deprecated. The library never touches pSync or pWrk. */
#define SHMEM_SYNC_VALUE 0L
#define SHMEM_SYNC_SIZE 8
#define SHMEM_BARRIER_SYNC_SIZE SHMEM_SYNC_SIZE
#define SHMEM_BCAST_SYNC_SIZE SHMEM_SYNC_SIZE
#define SHMEM_COLLECT_SYNC_SIZE SHMEM_SYNC_SIZE
#define SHMEM_REDUCE_SYNC_SIZE SHMEM_SYNC_SIZE
#define SHMEM_ALLTOALL_SYNC_SIZE SHMEM_SYNC_SIZE
#define SHMEM_ALLTOALLS_SYNC_SIZE SHMEM_SYNC_SIZE
#define SHMEM_REDUCE_MIN_WRKDATA_SIZE 1
#define _SHMEM_SYNC_VALUE SHMEM_SYNC_VALUE
#define _SHMEM_BARRIER_SYNC_SIZE SHMEM_BARRIER_SYNC_SIZE
#define _SHMEM_BCAST_SYNC_SIZE SHMEM_BCAST_SYNC_SIZE
#define _SHMEM_COLLECT_SYNC_SIZE SHMEM_COLLECT_SYNC_SIZE
#define _SHMEM_REDUCE_SYNC_SIZE SHMEM_REDUCE_SYNC_SIZE
#define _SHMEM_REDUCE_MIN_WRKDATA_SIZE SHMEM_REDUCE_MIN_WRKDATA_SIZE
#define _SHMEM_MAJOR_VERSION SHMEM_MAJOR_VERSION
#define _SHMEM_MINOR_VERSION SHMEM_MINOR_VERSION
#define _SHMEM_MAX_NAME_LEN SHMEM_MAX_NAME_LEN
#define _SHMEM_VENDOR_STRING SHMEM_VENDOR_STRING
#define _SHMEM_CMP_EQ SHMEM_CMP_EQ
#define _SHMEM_CMP_NE SHMEM_CMP_NE
#define _SHMEM_CMP_GT SHMEM_CMP_GT
#define _SHMEM_CMP_LE SHMEM_CMP_LE
#define _SHMEM_CMP_LT SHMEM_CMP_LT
#define _SHMEM_CMP_GE SHMEM_CMP_GE

/* What follows supports the declarations. Programs must not use it. */
#ifndef __CUDACC_RTC__
__extension__ typedef float _Complex symheap_complexf;
__extension__ typedef double _Complex symheap_complexd;
/* Bypass the procedure linkage table: many calls take less time than a jump through it. */
#if defined(__GNUC__) && __GNUC__ >= 6 && !defined(__clang__) && !defined(__CUDACC__) && defined(__x86_64__)
#define SYMHEAP_API __attribute__((__noplt__))
#else
#define SYMHEAP_API
#endif
#define SYMHEAP_NORETURN __attribute__((__noreturn__))
#if !defined(__cplusplus) && defined(__STDC_VERSION__) && __STDC_VERSION__ >= 201112L
#define SYMHEAP_GENERICS 1
#define SYMHEAP_FIRST(first, ...) (first)
#define SYMHEAP_SECOND(first, second, ...) (second)
#define SYMHEAP_FIFTH(first, second, third, fourth, fifth, ...) fifth
#define SYMHEAP_CHOICE(T, function) T *: function, const T *: function, volatile T *: function
/* It takes no argument, so a call that picks it does not compile. */
void symheap_unsupported_type(void);
#else
#define SYMHEAP_GENERICS 0
#endif

/* Where each PE's host space is mapped. The inline fast paths read this, and fall back on the library. */
struct symheap_direct {
  struct { uintptr_t start, size, on_first; } heap, variables;
  uintptr_t segment_size, inline_pes, plain_pes, reserved;
};
#ifdef __cplusplus
extern "C" struct symheap_direct symheap_direct_1;
#else
extern struct symheap_direct symheap_direct_1;
#endif

#if defined(__OPTIMIZE__) && !defined(SYMHEAP_NO_INLINE) && !defined(__CUDACC__) && !defined(__NVCOMPILER)
#define SYMHEAP_INLINE extern __inline__ __attribute__((__gnu_inline__))
/* The address on PE pe of an aligned symmetric element, or NULL if the library must be called. */
SYMHEAP_INLINE __attribute__((__always_inline__))
void *symheap_there(const void *own, uintptr_t size, int pe, uintptr_t pes) {
  const struct symheap_direct *direct = &symheap_direct_1;
  uintptr_t at = (uintptr_t)own, segment = (uintptr_t)pe * direct->segment_size;
  if (__builtin_expect((uintptr_t)pe >= pes || at % size != 0, 0)) return NULL;
  if (__builtin_expect(at - direct->heap.start < direct->heap.size, 1))
    return (void *)(at - direct->heap.start + direct->heap.on_first + segment);
  at -= direct->variables.start;
  return at < direct->variables.size ? (void *)(at + direct->variables.on_first + segment) : NULL;
}
#endif
#endif

/* GENERATED */

#ifdef __CUDACC_RTC__
#elif defined(__cplusplus)
extern "C++" {
inline int shmem_sync(shmem_team_t team) { return shmem_team_sync(team); }
inline void shmem_signal_set(shmem_ctx_t ctx, uint64_t *sig_addr, uint64_t signal, int pe) { shmem_ctx_signal_set(ctx, sig_addr, signal, pe); }
inline void shmem_signal_add(shmem_ctx_t ctx, uint64_t *sig_addr, uint64_t signal, int pe) { shmem_ctx_signal_add(ctx, sig_addr, signal, pe); }
}
#elif SYMHEAP_GENERICS
#define shmem_sync(...) SYMHEAP_FIFTH(__VA_ARGS__, shmem_sync, shmem_sync, shmem_sync, shmem_team_sync, 0)(__VA_ARGS__)
#define shmem_signal_set(...) _Generic(SYMHEAP_FIRST(__VA_ARGS__, 0), shmem_ctx_t: shmem_ctx_signal_set, default: shmem_signal_set)(__VA_ARGS__)
#define shmem_signal_add(...) _Generic(SYMHEAP_FIRST(__VA_ARGS__, 0), shmem_ctx_t: shmem_ctx_signal_add, default: shmem_signal_add)(__VA_ARGS__)
#endif

#ifdef SHMEM4PY
#include "symheap/shmem4py.h"
#endif

#endif
