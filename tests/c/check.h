/* What the C tests share. With the argument `device` their buffers are in the device space, so they
   read and write those through the library. */
#include <shmemx.h>
#include <string.h>

#include "common.h"

/* The exit status of a test that cannot run here. */
#define SKIPPED 77

static shmem_space_t space;

#define EACH(i, count) for (int i = 0; i < (int)(count); i++)
#define NEW(T, count) ((T *)shmem_space_calloc(space, count, sizeof(T)))
#define LOAD(local, symmetric) shmem_getmem(local, symmetric, sizeof local, me)
#define STORE(symmetric, local) shmem_putmem(symmetric, local, sizeof local, me)

static inline void start(int argc, char **argv) {
  shmem_init();
  join_ring(shmem_my_pe(), shmem_n_pes());
  space = argc > 1 && !strcmp(argv[1], "device") ? SHMEM_SPACE_DEVICE : SHMEM_SPACE_DEFAULT;
}

/* A field of /proc/self/status. */
static inline long status_of(const char *name) {
  char line[256];
  long value = -1;
  FILE *status = fopen("/proc/self/status", "r");
  while (fgets(line, sizeof line, status))
    if (!strncmp(line, name, strlen(name))) value = atol(line + strlen(name) + 1);
  fclose(status);
  return value;
}

static inline int is_spread(void) { return shmem_team_n_pes(SHMEM_TEAM_SHARED) < pes; }

/* The limit is in kB. In a multi-node job, libfabric's buffers are extra. */
static inline int holds_under(long limit) { return status_of("VmRSS") < limit + 150000 * is_spread(); }

/* Counts the lines of /proc/self/maps that contain `word`. */
static inline int mappings_with(const char *word) {
  char line[1024];
  int count = 0;
  FILE *maps = fopen("/proc/self/maps", "r");
  while (fgets(line, sizeof line, maps)) count += !!strstr(line, word);
  fclose(maps);
  return count;
}

#define WORD_TYPES(X) X(int, int) X(long, long) X(longlong, long long) X(uint, unsigned) X(ulong, unsigned long) X(ulonglong, unsigned long long)
#define INTEGER_TYPES(X) WORD_TYPES(X) X(char, char) X(schar, signed char) X(uchar, unsigned char) X(short, short) X(ushort, unsigned short)
#define REAL_TYPES(X) INTEGER_TYPES(X) X(float, float) X(double, double) X(longdouble, long double)
