// The ways to start, from a file that needs neither nvcc nor CUDA's headers.
//
//   start plain       under a launcher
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

extern "C" void shmem_init(), shmem_finalize();

static int work(bool dies = false) {
  int me = nvshmem_my_pe(), pes = nvshmem_n_pes();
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
  if (way == "plain") return nvshmem_init(), work();
  if (way == "openshmem") {
    shmem_init();
    int status = nvshmemx_init_attr(NVSHMEMX_INIT_WITH_SHMEM, &attr) || work();
    return fflush(stdout), shmem_finalize(), status;
  }
#ifdef WITH_MPI
  int rank;
  MPI_Comm half;
  MPI_Init(NULL, NULL);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_split(MPI_COMM_WORLD, rank % 2, -rank, &half);
  attr.mpi_comm = &half;
  return nvshmemx_init_attr(NVSHMEMX_INIT_WITH_MPI_COMM, &attr) || work() || MPI_Finalize();
#else
  nvshmemx_uniqueid_t id = NVSHMEMX_UNIQUEID_INITIALIZER;
  int pes = atoi(argv[2]), worst = 0;
  if (nvshmemx_get_uniqueid(&id)) return 1;
  // PE 0 comes last.
  for (int pe = pes; pe--; usleep(20000))
    if (!fork()) return nvshmemx_set_attr_uniqueid_args(pe, pes, &id, &attr) || nvshmemx_init_attr(NVSHMEMX_INIT_WITH_UNIQUEID, &attr) || work(way == "dies");
  for (int status; wait(&status) > 0;) worst = std::max(worst, WEXITSTATUS(status));
  return worst;
#endif
}
