/* What the tests in C and in CUDA C++ share. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/time.h>

static int me, pes, next, previous;

#define CHECK(holds) \
  do { \
    if (!(holds)) { \
      fprintf(stderr, "PE %d: %s:%d in %s: %s\n", me, __FILE__, __LINE__, __func__, #holds); \
      exit(1); \
    } \
  } while (0)

static inline void join_ring(int my_pe, int n_pes) {
  me = my_pe, pes = n_pes;
  next = (me + 1) % pes, previous = (me + pes - 1) % pes;
}

/* Prints the time of the fault. The job must end within five seconds of it. */
static inline void mark(void) {
  struct timeval now;
  gettimeofday(&now, NULL);
  printf("fault at %lld\n", now.tv_sec * 1000LL + now.tv_usec / 1000);
  fflush(stdout);
}
