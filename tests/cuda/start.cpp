// The ways to start, from a file that needs neither nvcc nor CUDA's headers.
//
//   start plain       under a launcher; it also makes the host's calls that the header writes out
//   start id N        forks N PEs, which share a unique id
//   start dies N      the same, and PE 1 is killed
//   start mpi         with -DWITH_MPI: a job of each half of MPI's ranks
//   start openshmem   inside a job of whichever OpenSHMEM it is linked with
#ifdef WITH_MPI
#include <mpi.h>
#endif
#include <nvshmem.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <string>

#include "../c/common.h"

extern "C" void shmem_init(), shmem_finalize();

static void written_out() {
  int provided, major, minor, patch;
  char name[NVSHMEM_MAX_NAME_LEN];
  CHECK(!nvshmem_init_thread(NVSHMEM_THREAD_SINGLE, &provided) && provided == NVSHMEM_THREAD_MULTIPLE);
  join_ring(nvshmem_my_pe(), nvshmem_n_pes());
  nvshmem_info_get_name(name), nvshmem_info_get_version(&major, &minor);
  CHECK(!strcmp(name, "symheap") && major == 1 && minor == 3);
  nvshmemx_vendor_get_version_info(&major, &minor, &patch);
  CHECK(10000 * major + 100 * minor + patch == NVSHMEM_VENDOR_VERSION);
  CHECK(!strcmp(nvshmemx_status_string(NVSHMEMX_ERROR_SYMMETRY), "NVSHMEMX_ERROR_SYMMETRY"));
  CHECK(!nvshmemx_cumodule_init(NULL) && !nvshmemx_cumodule_finalize(NULL));
  CHECK(!nvshmemx_culibrary_init(NULL) && !nvshmemx_culibrary_finalize(NULL));

  nvshmem_team_t row, column;
  nvshmem_team_config_t config = NVSHMEM_TEAM_CONFIG_INITIALIZER, found = config;
  config.num_contexts = 5;
  CHECK(!nvshmem_team_split_2d(NVSHMEM_TEAM_WORLD, 2, NULL, 0, &row, &config, NVSHMEM_TEAM_CONFIG_MASK_NUM_CONTEXTS, &column));
  nvshmem_team_get_config(column, &found);
  CHECK(nvshmem_team_my_pe(row) == me % 2 && nvshmem_team_my_pe(column) == me / 2 && found.num_contexts == 5);

  // The PE that makes a team's id need not be a member, and an id can be used again.
  uint64_t *id = (uint64_t *)nvshmem_malloc(sizeof *id);
  if (me == 0) CHECK(!nvshmemx_team_get_uniqueid(&config.uniqueid));
  nvshmem_uint64_p(id, config.uniqueid, me), nvshmem_barrier_all();
  config.uniqueid = nvshmem_uint64_g(id, 0);
  for (int round = 0; round < 2 && me > 0; round++) {
    CHECK(!nvshmemx_team_init(&row, &config, NVSHMEM_TEAM_CONFIG_MASK_UNIQUEID, pes - 1, pes - 1 - me));
    CHECK(nvshmem_team_my_pe(row) == pes - 1 - me && nvshmem_team_translate_pe(row, 0, NVSHMEM_TEAM_WORLD) == pes - 1);
    nvshmem_team_destroy(row);
  }
  nvshmem_free(id);

  uint64_t *signal = (uint64_t *)nvshmem_align(1 << 16, sizeof *signal);
  CHECK(signal && (uintptr_t)signal % (1 << 16) == 0);
  nvshmemx_signal_op(signal, 20 + me, NVSHMEM_SIGNAL_SET, next);
  nvshmemx_flush(), nvshmemx_flush_on_stream(NULL), nvshmem_barrier_all();
  CHECK(nvshmem_signal_fetch(signal) == 20u + previous);
  nvshmem_free(signal);
}

static int work(bool dies = false) {
  join_ring(nvshmem_my_pe(), nvshmem_n_pes());
  int *data = (int *)nvshmem_malloc(2 * sizeof(int));
  if (dies && me == 1) raise(SIGKILL);
  nvshmem_int_p(data, 10 + me, (me + 1) % pes);
  nvshmem_barrier_all();
  nvshmem_int_sum_reduce(NVSHMEM_TEAM_WORLD, data + 1, data, 1);
  printf("PE %d of %d got %d and %d\n", me, pes, nvshmem_int_g(data, me), nvshmem_int_g(data + 1, me));
  nvshmem_finalize();
  return 0;
}

int main(int, char **argv) {
  std::string way = argv[1];
  nvshmemx_init_attr_t attr = NVSHMEMX_INIT_ATTR_INITIALIZER;
  if (way == "plain") return written_out(), work();
  if (way == "openshmem") {
    shmem_init();
    int status = nvshmemx_hostlib_init_attr(NVSHMEMX_INIT_WITH_SHMEM, &attr) || work();
    return fflush(stdout), shmem_finalize(), status;
  }
#ifdef WITH_MPI
  int rank;
  MPI_Comm half;
  MPI_Init(NULL, NULL);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_split(MPI_COMM_WORLD, rank % 2, -rank, &half);
  return nvshmemx_set_attr_mpi_comm_args(&half, &attr) || nvshmemx_init_attr(NVSHMEMX_INIT_WITH_MPI_COMM, &attr) || work() || MPI_Finalize();
#else
  nvshmemx_uniqueid_t id = NVSHMEMX_UNIQUEID_INITIALIZER;
  int worst = 0;
  pes = atoi(argv[2]);
  if (nvshmemx_get_uniqueid(&id)) return 1;
  // PE 0 comes last.
  for (int pe = pes; pe--; usleep(20000))
    if (!fork()) return nvshmemx_set_attr_uniqueid_args(pe, pes, &id, &attr) || nvshmemx_init_attr(NVSHMEMX_INIT_WITH_UNIQUEID, &attr) || work(way == "dies");
  for (int status; wait(&status) > 0;) worst = std::max(worst, WEXITSTATUS(status));
  return worst;
#endif
}
