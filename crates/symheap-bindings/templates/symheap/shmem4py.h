/* What -DSHMEM4PY adds to shmem.h. That package takes a team for a pointer, and assumes OpenSHMEM 1.4
   of a library that it does not know. */
#pragma once

/* The library reads the low half of such a team's register, and writes the low half of its variable. */
#define SYMHEAP_CLEARED(team) (*(team) = 0, (team))
#define shmem_ctx_get_team(ctx, team) shmem_ctx_get_team(ctx, SYMHEAP_CLEARED(team))
#define shmem_team_split_strided(parent, start, stride, size, config, mask, team) \
  shmem_team_split_strided(parent, start, stride, size, config, mask, SYMHEAP_CLEARED(team))
#define shmem_team_split_2d(parent, xrange, x_config, x_mask, x_team, y_config, y_mask, y_team) \
  shmem_team_split_2d(parent, xrange, x_config, x_mask, SYMHEAP_CLEARED(x_team), y_config, y_mask, SYMHEAP_CLEARED(y_team))

#define PySHMEM_HAVE_shmem_malloc_with_hints 1
#define PySHMEM_HAVE_shmem_team_t 1
#define PySHMEM_HAVE_SHMEM_CTX_INVALID 1
#define PySHMEM_HAVE_shmem_amo_nbi 1
#define PySHMEM_HAVE_shmem_put_signal 1
#define PySHMEM_HAVE_shmem_signal_fetch 1
#define PySHMEM_HAVE_shmem_signal_wait_until 1
#define PySHMEM_HAVE_shmem_broadcast 1
#define PySHMEM_HAVE_shmem_broadcastmem 1
#define PySHMEM_HAVE_shmem_collect 1
#define PySHMEM_HAVE_shmem_collectmem 1
#define PySHMEM_HAVE_shmem_fcollect 1
#define PySHMEM_HAVE_shmem_fcollectmem 1
#define PySHMEM_HAVE_shmem_alltoall 1
#define PySHMEM_HAVE_shmem_alltoallmem 1
#define PySHMEM_HAVE_shmem_alltoalls 1
#define PySHMEM_HAVE_shmem_alltoallsmem 1
#define PySHMEM_HAVE_shmem_reduce 1
#define PySHMEM_HAVE_shmem_wait_test_many 1
#define PySHMEM_HAVE_shmem_pcontrol 1
