/* PE 0 dumps core, with a little data in a large block and in a large array. */
#include "check.h"

static char array[300 << 20];

int main(int argc, char **argv) {
  start(argc, argv);
  char *block = shmem_malloc(sizeof array);
  /* These strings appear nowhere else in the process. */
  for (int i = 0; i < 8; i++) block[(200 << 20) + i] = "ifbq!pg!"[i] - 1, array[(100 << 20) + i] = "bssbz!pg"[i] - 1;
  block[(200 << 20) + 8] = array[(100 << 20) + 8] = '0' + me;
  shmem_barrier_all();
  if (me == 0) abort();
  shmem_barrier_all();
  return array[argc];
}
