/* nvshmem.h has the extensions too. */
#include "nvshmem.h"
