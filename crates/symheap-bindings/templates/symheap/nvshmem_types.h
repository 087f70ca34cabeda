/* The constants and types of NVSHMEM's interface. */
#pragma once

#include "../nvshmem_version.h"
#include "integers.h"

#define NVSHMEM_VENDOR_STRING "symheap"
#define NVSHMEM_MAX_NAME_LEN 256
/* Lets a program detect that it is built against symheap. */
#define NVSHMEM_IS_SYMHEAP 1

typedef enum {
  NVSHMEM_CMP_EQ, NVSHMEM_CMP_NE, NVSHMEM_CMP_GT, NVSHMEM_CMP_LE, NVSHMEM_CMP_LT, NVSHMEM_CMP_GE,
  NVSHMEM_CMP_SENTINEL = 0x7fffffff
} nvshmemx_cmp_type_t;
typedef enum { NVSHMEM_SIGNAL_SET = 9, NVSHMEM_SIGNAL_ADD = 10 } nvshmemx_signal_op_t;
typedef enum {
  NVSHMEM_THREAD_SINGLE, NVSHMEM_THREAD_FUNNELED, NVSHMEM_THREAD_SERIALIZED, NVSHMEM_THREAD_MULTIPLE,
  NVSHMEM_THREAD_TYPE_SENTINEL = 0x7fffffff
} nvshmemx_thread_support_t;
typedef enum {
  NVSHMEM_STATUS_NOT_INITIALIZED, NVSHMEM_STATUS_IS_BOOTSTRAPPED, NVSHMEM_STATUS_IS_INITIALIZED,
  NVSHMEM_STATUS_LIMITED_MPG, NVSHMEM_STATUS_FULL_MPG, NVSHMEM_STATUS_INVALID = 0x7fffffff
} nvshmemx_init_status_t;
enum nvshmemx_status {
  NVSHMEMX_SUCCESS, NVSHMEMX_ERROR_INVALID_VALUE, NVSHMEMX_ERROR_OUT_OF_MEMORY, NVSHMEMX_ERROR_NOT_SUPPORTED,
  NVSHMEMX_ERROR_SYMMETRY, NVSHMEMX_ERROR_GPU_NOT_SELECTED, NVSHMEMX_ERROR_COLLECTIVE_LAUNCH_FAILED,
  NVSHMEMX_ERROR_INTERNAL, NVSHMEMX_ERROR_SENTINEL = 0x7fffffff
};
enum { NVSHMEM_PE_INVALID = -1 };

#ifdef __cplusplus
typedef bool nvshmemx_bool_t;
#else
__extension__ typedef _Bool nvshmemx_bool_t;
#endif

typedef int32_t nvshmem_team_t;
typedef nvshmem_team_t nvshmemx_team_t;
typedef enum {
  NVSHMEM_TEAM_INVALID = -1, NVSHMEM_TEAM_WORLD, NVSHMEM_TEAM_SHARED, NVSHMEMX_TEAM_NODE, NVSHMEMX_TEAM_SAME_MYPE_NODE,
  NVSHMEMI_TEAM_SAME_GPU, NVSHMEMI_TEAM_GPU_LEADERS, NVSHMEM_TEAMS_MIN = 7, NVSHMEM_TEAM_INDEX_MAX = 0x7fffffff,
  NVSHMEM_TEAM_WORLD_INDEX = 0, NVSHMEM_TEAM_SHARED_INDEX, NVSHMEM_TEAM_NODE_INDEX, NVSHMEM_TEAM_SAME_MYPE_NODE_INDEX,
  NVSHMEM_TEAM_SAME_GPU_INDEX, NVSHMEM_TEAM_GPU_LEADERS_INDEX
} nvshmem_team_id_t;

/* Programs may pass these structures uninitialized. This version value shows that an initializer was used. */
#define SYMHEAP_INITIALISED 0x53480001

typedef uint64_t nvshmemx_team_uniqueid_t;
typedef struct {
  int version, num_contexts;
  nvshmemx_team_uniqueid_t uniqueid;
  char reserved[48];
} nvshmem_team_config_t;
#define NVSHMEM_TEAM_CONFIG_INITIALIZER {SYMHEAP_INITIALISED, -1, 0, {0}}
#define NVSHMEM_TEAM_CONFIG_MASK_NUM_CONTEXTS 1L
#define NVSHMEM_TEAM_CONFIG_MASK_UNIQUEID 2L

typedef struct {
  int version;
  char internal[124];
} nvshmemx_uniqueid_t;
#define NVSHMEMX_UNIQUEID_INITIALIZER {SYMHEAP_INITIALISED, {0}}

typedef struct {
  int version;
  nvshmemx_uniqueid_t *id;
  int myrank, nranks;
} nvshmemx_uniqueid_args_t;
#define NVSHMEMX_UNIQUEID_ARGS_INITIALIZER {SYMHEAP_INITIALISED, 0, -1, -1}

typedef struct {
  int version;
  nvshmemx_uniqueid_args_t uid_args;
  int cuda_device_id;
  char reserved[92];
} nvshmemx_init_args_t;
#define NVSHMEMX_INIT_ARGS_INITIALIZER {SYMHEAP_INITIALISED, NVSHMEMX_UNIQUEID_ARGS_INITIALIZER, -1, {0}}

typedef struct {
  int version;
  void *mpi_comm;
  nvshmemx_init_args_t args;
} nvshmemx_init_attr_t;
#define NVSHMEMX_INIT_ATTR_INITIALIZER {SYMHEAP_INITIALISED, 0, NVSHMEMX_INIT_ARGS_INITIALIZER}

enum { NVSHMEMX_INIT_THREAD_PES = 1, NVSHMEMX_INIT_WITH_MPI_COMM = 2, NVSHMEMX_INIT_WITH_SHMEM = 4, NVSHMEMX_INIT_WITH_UNIQUEID = 8 };
