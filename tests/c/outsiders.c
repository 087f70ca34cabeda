/* Only the members of a team have its blocks. Four PEs form two rows, whose blocks share an offset.
   The arguments are a space, and the call that PE 2 aims at PE 1, if any. */
#include "check.h"

/* The members of a row reach each other's block, and all PEs reach the world's. */
static void members_have_it(long *block, long *world) {
  int partner = me ^ 1, outsider = me ^ 2;
  shmem_long_p(block, 10 + me, partner);
  shmem_long_atomic_add(world, 20 + me, outsider);
  shmem_barrier_all();
  CHECK(shmem_long_g(block, me) == 10 + partner && shmem_long_g(world, me) == 20 + outsider);
  CHECK(shmem_addr_accessible(block, partner) && !shmem_addr_accessible(block, outsider));
  CHECK(!shmem_ptr(block, outsider) && shmem_addr_accessible(world, outsider));
}

static void reach_out(const char *call, long *block, long *world) {
  long values[2] = {0};
  mark();
  if (!strcmp(call, "p")) shmem_long_p(block, 1, 1);
  if (!strcmp(call, "get")) shmem_long_get(values, block, 2, 1);
  if (!strcmp(call, "iput")) shmem_long_iput(block, values, 2, 1, 2, 1);
  if (!strcmp(call, "atomic")) shmem_long_atomic_inc(block + 3, 1);
  if (!strcmp(call, "signal")) shmem_long_put_signal(world, values, 1, (uint64_t *)block, 1, SHMEM_SIGNAL_SET, 1);
  if (!strcmp(call, "stream")) shmemx_long_put_on_stream(block, world, 1, 1, NULL);
  if (!strcmp(call, "reduce")) shmem_long_sum_reduce(SHMEM_TEAM_WORLD, block, world, 1);
}

int main(int argc, char **argv) {
  start(argc, argv);
  shmem_team_t parent = space == SHMEM_SPACE_DEVICE ? SHMEM_TEAM_GPU : SHMEM_TEAM_WORLD, row, column;
  if (!strcmp(argv[1], "further")) {
    shmem_space_config_t config = {SHMEM_DEVICE_CPU, 1 << 20, SHMEM_SPACE_FLAG_DEFAULT};
    CHECK(shmem_space_create(&config, &space, &parent) == 0);
  }
  CHECK(shmem_team_split_2d(parent, 2, NULL, 0, &row, NULL, 0, &column) == 0);
  long *block = shmem_team_calloc(row, 4, sizeof *block), *world = NEW(long, 1);
  members_have_it(block, world);
  if (argc > 2 && me == 2) reach_out(argv[2], block, world);
  shmem_barrier_all();

  /* The world's next block may take the place of the row's. */
  shmem_team_free(row, block);
  long *later = NEW(long, 4);
  shmem_long_p(later, me, next);
  shmem_barrier_all();
  CHECK(shmem_long_g(later, me) == previous);
  shmem_finalize();
}
