/* Programs that use signals, threads and descriptors in their own way. The argument picks one. */
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <unistd.h>

#include "check.h"

static long table[512] = {1, 2, 3}, inbox;

static void pass_around(void) {
  shmem_long_p(&inbox, 100 + me, next);
  shmem_barrier_all();
  CHECK(inbox == 100 + previous);
}

/* A signal that this thread blocks must stay pending, and not go to a thread of the library. */
static void wait_for_signal(void) {
  sigset_t set, pending;
  int got = 0;
  sigemptyset(&set);
  sigaddset(&set, SIGUSR1);
  CHECK(!sigprocmask(SIG_BLOCK, &set, &pending) && !sigismember(&pending, SIGTERM));
  kill(getpid(), SIGUSR1);
  usleep(100000);
  CHECK(!sigwait(&set, &got) && got == SIGUSR1);
}

/* The process was started with descriptors 0 to 2 closed, so it reports by its status alone. */
static void use_closed_descriptors(void) {
  char byte = 0;
  for (int descriptor = 0; descriptor <= 2; descriptor++) {
    CHECK(write(descriptor, "overwritten", 11) == -1 && errno == EBADF);
    CHECK(read(descriptor, &byte, 1) == -1 && errno == EBADF);
  }
  CHECK(table[0] == 1);
}

static void *outlive_main(void *waits) {
  usleep(500000);
  if (waits) shmem_long_wait_until(&inbox, SHMEM_CMP_EQ, -1);
  shmem_barrier_all();
  printf("PE %d finished its work\n", me);
  return NULL;
}

static void say_goodbye(void) { printf("PE %d ran its exit handler\n", me); }

static void leave_main(void *waits) {
  pthread_t thread;
  atexit(say_goodbye);
  CHECK(!pthread_create(&thread, NULL, outlive_main, waits));
  pthread_exit(NULL);
}

static void tick(int number) { (void)number; }

/* At 10 kHz, and without SA_RESTART. */
static void start_timer(void) {
  struct sigaction action = {.sa_handler = tick};
  struct itimerval timer = {{0, 100}, {0, 100}};
  CHECK(!sigaction(SIGALRM, &action, NULL) && !setitimer(ITIMER_REAL, &timer, NULL));
}

static void crash(void) {
  printf("PE %d reached step 1\n", me);
  shmem_barrier_all();
  if (me == 1) raise(SIGKILL);
}

#define WHEN(name) if (!strcmp(argv[1], name))

int main(int argc, char **argv) {
  WHEN("timer") start_timer();
  start(argc, argv);
  pass_around();
  WHEN("sigwait") wait_for_signal();
  WHEN("closed") use_closed_descriptors();
  WHEN("pthread_exit") leave_main(NULL);
  WHEN("pthread_exit_deadlock") leave_main(&inbox);
  WHEN("crash") crash();
  shmem_barrier_all();
  shmem_finalize();
  /* The timer would interrupt our own write. */
  signal(SIGALRM, SIG_IGN);
  printf("PE %d of %d is done\n", me, pes);
}
