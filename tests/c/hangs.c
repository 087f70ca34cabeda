/* Jobs of three PEs that wait for ever, and one that a timer wakes. Comments name the lines that
   reports must have. */
#include <signal.h>
#include <unistd.h>

#include "check.h"

static long word = -7, arrays[2][SHMEM_SYNC_SIZE];

static void wake(int number) { word = number == SIGALRM; }

#define WHEN(name) if (!strcmp(argv[1], name))

int main(int argc, char **argv) {
  start(argc, argv);
  if (me == 1) printf("the word is at %p\n", (void *)&word);
  mark();
  WHEN("exit") {
    if (me == 1) return 0;
    shmem_wait_until(&word, SHMEM_CMP_GT, 0);
  }
  WHEN("sets") me == 2 ? (void)sleep(30) : shmem_barrier(0, 0, 2, arrays[me]);
  WHEN("alarm") if (me == 1) signal(SIGALRM, wake), alarm(2);
  if (me == 1) shmem_wait_until(&word, SHMEM_CMP_EQ, 1); /* wait */
  shmem_barrier_all(); /* barrier */
  shmem_finalize();
}
