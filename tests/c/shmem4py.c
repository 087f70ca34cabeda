/* Teams as the package shmem4py uses them: as pointers. */
#define SHMEM4PY
#include "check.h"

int main(void) {
  shmem_init();
  join_ring(shmem_my_pe(), shmem_n_pes());
  shmem_team_t team, found;
  memset(&team, 0x55, sizeof(void *)), memset(&found, 0x55, sizeof(void *));
  CHECK(!shmem_team_split_strided(SHMEM_TEAM_WORLD, 1, 1, 1, NULL, 0, &team));
  CHECK(me == 1 ? shmem_team_n_pes(team) == 1 : team == SHMEM_TEAM_INVALID);
  CHECK(!shmem_ctx_get_team(SHMEM_CTX_DEFAULT, &found) && found == SHMEM_TEAM_WORLD);
  shmem_finalize();
}
