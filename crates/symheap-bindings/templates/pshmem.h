/* The profiling interface. Each function of the library is a weak alias of the one here. */
#ifndef SYMHEAP_PSHMEM_H
#define SYMHEAP_PSHMEM_H

#include "shmemg.h"
#include "shmemx.h"

/* GENERATED */

#endif
