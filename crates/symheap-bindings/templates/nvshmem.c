/* The functions behind nvshmem.h. Each passes its arguments to the core. */
#include "core.h"

void symheap_nvshmemi_start(unsigned layout, unsigned flags, const void *comm, const void *id, int pe, int pes) {
  static const struct site site = {.name = "nvshmem_init"};
  symheap_start(SITE, layout, flags, comm, id, pe, pes);
}

/* GENERATED */
