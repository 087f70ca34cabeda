/* Global and static variables are symmetric, and a forked child has its own. */
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

int given = 7;
static const int constant[2] = {5, 6};
static char untouched[1 << 30];
static volatile long ticks, stop;
static long early;

__attribute__((constructor)) static void before_main(void) { early = 3; }

static void *tick(void *unused) {
  long own = 0;
  while (!stop) CHECK(ticks++ == own++);
  return unused;
}

static void forks(int depth) {
  int before = given, status;
  pid_t child = fork();
  if (child == 0) {
    usleep(2000);
    CHECK(given == before && untouched[sizeof untouched - 1] == 1 + previous && early == 3);
    given = -1;
    if (depth) forks(depth - 1);
    exit(0);
  }
  given += 100;
  CHECK(waitpid(child, &status, 0) == child && status == 0 && given == before + 100);
}

int main(int argc, char **argv) {
  /* No write of a running thread is lost in initialisation. */
  pthread_t thread;
  pthread_create(&thread, NULL, tick, NULL);
  given += 1;
  start(argc, argv);
  stop = 1;
  pthread_join(thread, NULL);

  static int local;
  CHECK(shmem_g(&given, next) == 8 && shmem_g(&early, next) == 3 && shmem_g(constant + 1, next) == 6);
  CHECK(shmem_ptr(&local, me) == &local && shmem_addr_accessible(&given, next) && !shmem_addr_accessible(&thread, next));
  if (shmem_team_translate_pe(SHMEM_TEAM_WORLD, next, SHMEM_TEAM_SHARED) >= 0) *(int *)shmem_ptr(&local, next) = me;
  else {
    CHECK(!shmem_ptr(&local, next));
    shmem_p(&local, me, next);
  }
  shmem_p(untouched + sizeof untouched - 1, 1 + me, next);
  shmem_barrier_all();
  CHECK(local == previous);
  forks(1);
  CHECK(system("true") == 0 && holds_under(20000));
  shmem_barrier_all();
  CHECK(shmem_g(&given, next) == 108);
  shmem_finalize();
}
