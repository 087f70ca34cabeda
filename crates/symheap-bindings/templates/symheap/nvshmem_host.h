/* NVSHMEM's host calls that unpack a structure, or that need the program's own CUDA runtime. */
#pragma once
#pragma GCC system_header

SYMHEAP_HOST(void nvshmemi_start(unsigned layout, unsigned flags, const void *comm, const void *id, int pe, int pes), nvshmemi_start)

SYMHEAP_HOST_INLINE int nvshmemx_init_attr(unsigned flags, nvshmemx_init_attr_t *attr) {
  const nvshmemx_uniqueid_args_t *by_id = attr && flags == NVSHMEMX_INIT_WITH_UNIQUEID ? &attr->args.uid_args : NULL;
#if SYMHEAP_HAS_CUDA
  if (attr && attr->version == SYMHEAP_INITIALISED && attr->args.cuda_device_id >= 0 && cudaSetDevice(attr->args.cuda_device_id))
    return NVSHMEMX_ERROR_GPU_NOT_SELECTED;
#endif
  nvshmemi_start(SYMHEAP_LAYOUT_VERSION, flags, attr && flags == NVSHMEMX_INIT_WITH_MPI_COMM ? attr->mpi_comm : NULL,
                 by_id && by_id->id ? by_id->id->internal : NULL, by_id ? by_id->myrank : 0, by_id ? by_id->nranks : 0);
  return NVSHMEMX_SUCCESS;
}

/* This bypasses nvshmemx_init_attr, so that a program need not link the CUDA runtime. */
SYMHEAP_HOST_INLINE void nvshmem_init(void) { nvshmemi_start(SYMHEAP_LAYOUT_VERSION, 0, NULL, NULL, 0, 0); }

SYMHEAP_HOST_INLINE int nvshmem_init_thread(int requested, int *provided) {
  nvshmem_init();
  if (provided) *provided = NVSHMEM_THREAD_MULTIPLE;
  return NVSHMEMX_SUCCESS;
}

SYMHEAP_HOST_INLINE int nvshmemx_hostlib_init_attr(unsigned flags, nvshmemx_init_attr_t *attr) { return nvshmemx_init_attr(flags, attr); }
SYMHEAP_HOST_INLINE void nvshmemx_hostlib_finalize(void) { nvshmem_finalize(); }

SYMHEAP_HOST_INLINE int nvshmemx_get_uniqueid(nvshmemx_uniqueid_t *id) { return nvshmemi_make_id(id ? id->internal : NULL); }

SYMHEAP_HOST_INLINE int nvshmemx_set_attr_uniqueid_args(int myrank, int nranks, const nvshmemx_uniqueid_t *id, nvshmemx_init_attr_t *attr) {
  if (!attr) return NVSHMEMX_ERROR_INVALID_VALUE;
  attr->args.uid_args.id = (nvshmemx_uniqueid_t *)id, attr->args.uid_args.myrank = myrank, attr->args.uid_args.nranks = nranks;
  return NVSHMEMX_SUCCESS;
}

SYMHEAP_HOST_INLINE int nvshmemx_set_attr_mpi_comm_args(void *mpi_comm, nvshmemx_init_attr_t *attr) {
  if (!attr) return NVSHMEMX_ERROR_INVALID_VALUE;
  attr->mpi_comm = mpi_comm;
  return NVSHMEMX_SUCCESS;
}

SYMHEAP_HOST_INLINE int nvshmem_team_split_strided(nvshmem_team_t parent, int start, int stride, int size,
                                                   const nvshmem_team_config_t *config, long mask, nvshmem_team_t *team) {
  return nvshmemi_team_split_strided(parent, start, stride, size, config ? &config->num_contexts : NULL, mask, team);
}

SYMHEAP_HOST_INLINE int nvshmem_team_split_2d(nvshmem_team_t parent, int xrange,
                                              const nvshmem_team_config_t *x_config, long x_mask, nvshmem_team_t *x_team,
                                              const nvshmem_team_config_t *y_config, long y_mask, nvshmem_team_t *y_team) {
  return nvshmemi_team_split_2d(parent, xrange, x_config ? &x_config->num_contexts : NULL, x_mask, x_team,
                                y_config ? &y_config->num_contexts : NULL, y_mask, y_team);
}

SYMHEAP_HOST_INLINE int nvshmemx_team_init(nvshmem_team_t *team, nvshmem_team_config_t *config, long mask, int npes, int rank) {
  if (!team || !config) return NVSHMEMX_ERROR_INVALID_VALUE;
  return nvshmemi_team_init(team, config->uniqueid, mask & NVSHMEM_TEAM_CONFIG_MASK_NUM_CONTEXTS ? config->num_contexts : 0, npes, rank);
}

SYMHEAP_HOST_INLINE void nvshmem_team_get_config(nvshmem_team_t team, nvshmem_team_config_t *config) {
  nvshmemi_team_get_config(team, NVSHMEM_TEAM_CONFIG_MASK_NUM_CONTEXTS, config ? &config->num_contexts : NULL);
}

/* Modules need no initialization. These calls take a CUmodule or a CUlibrary. */
struct CUmod_st;
struct CUlib_st;
SYMHEAP_HOST_INLINE int nvshmemx_cumodule_init(struct CUmod_st *module) { return NVSHMEMX_SUCCESS; }
SYMHEAP_HOST_INLINE int nvshmemx_cumodule_finalize(struct CUmod_st *module) { return NVSHMEMX_SUCCESS; }
SYMHEAP_HOST_INLINE int nvshmemx_culibrary_init(struct CUlib_st *library) { return NVSHMEMX_SUCCESS; }
SYMHEAP_HOST_INLINE int nvshmemx_culibrary_finalize(struct CUlib_st *library) { return NVSHMEMX_SUCCESS; }

SYMHEAP_HOST_INLINE const char *nvshmemx_status_string(int status) {
#define SYMHEAP_STATUS(name) case name: return #name;
  switch (status) {
    SYMHEAP_STATUS(NVSHMEMX_SUCCESS) SYMHEAP_STATUS(NVSHMEMX_ERROR_INVALID_VALUE) SYMHEAP_STATUS(NVSHMEMX_ERROR_OUT_OF_MEMORY)
    SYMHEAP_STATUS(NVSHMEMX_ERROR_NOT_SUPPORTED) SYMHEAP_STATUS(NVSHMEMX_ERROR_SYMMETRY) SYMHEAP_STATUS(NVSHMEMX_ERROR_GPU_NOT_SELECTED)
    SYMHEAP_STATUS(NVSHMEMX_ERROR_COLLECTIVE_LAUNCH_FAILED) SYMHEAP_STATUS(NVSHMEMX_ERROR_INTERNAL)
  }
#undef SYMHEAP_STATUS
  return "not a status";
}

#define SYMHEAP_SAY(stream, ...) (fprintf(stream, "%s:%d: ", __FILE__, __LINE__), fprintf(stream, __VA_ARGS__), (void)fputc('\n', stream))
#define NVSHMEMI_ERROR_PRINT(...) SYMHEAP_SAY(stderr, __VA_ARGS__)
#define NVSHMEMI_WARN_PRINT(...) SYMHEAP_SAY(stdout, __VA_ARGS__)
#define NVSHMEMI_ERROR_EXIT(...) (SYMHEAP_SAY(stderr, __VA_ARGS__), exit(1))

#if SYMHEAP_HAS_CUDA
typedef struct nvshmemx_collective_launch_attr { cudaLaunchConfig_t cuda_config; } nvshmemx_collective_launch_attr_t;

/* Finds the most blocks of a launch like `config` that can be resident at once. Returns CUDA's error. */
SYMHEAP_HOST_INLINE cudaError_t symheap_largest_grid(cudaLaunchConfig_t config, const void *kernel, int *blocks) {
  int device = 0, multiprocessors = 0, each = 0, cluster = 1;
  for (unsigned i = 0; i < config.numAttrs; i++) {
    if (config.attrs[i].id != cudaLaunchAttributeClusterDimension) continue;
    config.gridDim.x = config.attrs[i].val.clusterDim.x, config.gridDim.y = config.attrs[i].val.clusterDim.y;
    config.gridDim.z = config.attrs[i].val.clusterDim.z;
    cluster = (int)(config.gridDim.x * config.gridDim.y * config.gridDim.z);
  }
  cudaError_t error = cudaGetDevice(&device);
  if (!error) error = cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device);
  int threads = (int)(config.blockDim.x * config.blockDim.y * config.blockDim.z);
  if (!error) error = cluster > 1 ? cudaOccupancyMaxActiveClusters(&each, kernel, &config)
                                  : cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, kernel, threads, config.dynamicSmemBytes);
  *blocks = cluster * nvshmemi_share_of_gpu(cluster > 1 ? each : each * multiprocessors);
  return error;
}

SYMHEAP_HOST_INLINE int nvshmemx_collective_launch_attr(const nvshmemx_collective_launch_attr_t *attr, const void *kernel, void **args) {
  cudaLaunchAttribute attributes[32];
  if (!attr || attr->cuda_config.numAttrs >= 32) return NVSHMEMX_ERROR_INVALID_VALUE;
  cudaLaunchConfig_t config = attr->cuda_config;
  int most = 0, says_cooperative = 0;
  cudaError_t error = symheap_largest_grid(config, kernel, &most);
  if (!config.gridDim.x && !config.gridDim.y && !config.gridDim.z) config.gridDim.x = most, config.gridDim.y = config.gridDim.z = 1;
  int status = nvshmemi_agree_launch((size_t)config.gridDim.x * config.gridDim.y * config.gridDim.z, most, error);
  if (status) return status;
  for (unsigned i = 0; i < config.numAttrs; i++) {
    attributes[i] = config.attrs[i];
    says_cooperative |= attributes[i].id == cudaLaunchAttributeCooperative;
  }
  if (!says_cooperative) attributes[config.numAttrs].id = cudaLaunchAttributeCooperative, attributes[config.numAttrs++].val.cooperative = 1;
  config.attrs = attributes;
  error = cudaLaunchKernelExC(&config, kernel, args);
  if (error) nvshmemi_launch_failed(cudaGetErrorString(error));
  return NVSHMEMX_SUCCESS;
}

SYMHEAP_HOST_INLINE int nvshmemx_collective_launch(const void *kernel, dim3 grid, dim3 block, void **args, size_t shared_bytes, cudaStream_t stream) {
  nvshmemx_collective_launch_attr_t attr = {{grid, block, shared_bytes, stream, NULL, 0}};
  return nvshmemx_collective_launch_attr(&attr, kernel, args);
}

SYMHEAP_HOST_INLINE int nvshmemx_collective_launch_query_gridsize(const void *kernel, dim3 block, void **args, size_t shared_bytes, int *blocks) {
  cudaLaunchConfig_t config = {block, block, shared_bytes, NULL, NULL, 0};
  return symheap_largest_grid(config, kernel, blocks) ? NVSHMEMX_ERROR_INTERNAL : NVSHMEMX_SUCCESS;
}
#endif
