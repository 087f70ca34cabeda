/* A forked child has its parent's blocks as they were at the fork, and no peer's. */
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

static long variables[100] = {1};

static int status_of_child(pid_t child) {
  int status;
  CHECK(waitpid(child, &status, 0) == child);
  return status;
}

int main(int argc, char **argv) {
  start(argc, argv);
  long *block = shmem_malloc(sizeof *block);
  int go[2];
  char byte;
  *block = 40 + me;
  CHECK(pipe(go) == 0);
  pid_t child = fork();
  if (child == 0) {
    int is_right = read(go[0], &byte, 1) == 1 && *block == 40 + me && variables[0] == 1;
    *block = 0;
    _exit(!is_right);
  }
  shmem_free(block);
  long *successor = shmem_malloc(sizeof *successor);
  *successor = -7;
  CHECK(successor == block && write(go[1], "", 1) == 1);
  CHECK(status_of_child(child) == 0 && *successor == -7);

  volatile long *theirs = shmem_ptr(successor, next);
  if (theirs && me == 0) {
    if ((child = fork()) == 0) _exit(*theirs == -7 ? 0 : 100);
    CHECK(status_of_child(child) != 0);
  }
  shmem_finalize();
}
