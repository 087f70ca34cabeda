/* Uses MPI beside OpenSHMEM, and prints the size of each job. The argument says which starts first. */
#include <shmem.h>
#include <stdio.h>
#include <string.h>

#ifdef MPICH_ABI
/* MPICH's launcher and library are often installed without its headers. */
#define MPI_COMM_WORLD 0x44000000
int MPI_Init(int *, char ***), MPI_Comm_size(int, int *), MPI_Finalize(void);
#else
#include <mpi.h>
#endif

int main(int argc, char **argv) {
  int ranks, is_mpi_first = !strcmp(argv[1], "mpi_first");
  if (is_mpi_first) MPI_Init(&argc, &argv);
  shmem_init();
  if (!is_mpi_first) MPI_Init(&argc, &argv);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  printf("%d PEs and %d ranks\n", shmem_n_pes(), ranks);
  if (!is_mpi_first) MPI_Finalize();
  shmem_finalize();
  if (is_mpi_first) MPI_Finalize();
}
