/* What the parts of the strict provider share. CONTRIBUTING.md describes it. */
#define _GNU_SOURCE
#include <pthread.h>
#include <rdma/fabric.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* The rules of one real provider, from its manual page. */
struct role {
  const char *name, *provider, *domain_format;
  int mr_mode;
  size_t inject_bytes, message_bytes;
  /* Whether it keeps closed registrations for reuse, and whether it pins their pages for writing. */
  bool caches, pins_writable;
  /* Whether its RMA writes take immediate data. */
  bool has_immediate_data;
};
extern const struct role *role;

/* Whether it plays libfabric 1.20 on a node that reaches GPU memory only through a dma-buf. */
static inline bool needs_dma_buf(void) { return getenv("STRICT_HMEM") && !strcmp(getenv("STRICT_HMEM"), "dma-buf"); }

/* Held in every call. Each endpoint has one thread at a time, but a process may have several. */
extern pthread_mutex_t strict_lock;
static inline void unlock(pthread_mutex_t **held) { pthread_mutex_unlock(*held); }
#define LOCKED __attribute__((cleanup(unlock))) pthread_mutex_t *held = (pthread_mutex_lock(&strict_lock), &strict_lock)

/* Ends the process unless the caller has kept a rule. */
#define RULE(holds, ...)                      \
  do {                                        \
    if (holds) break;                         \
    fprintf(stderr, "strict provider: " __VA_ARGS__); \
    fputc('\n', stderr);                      \
    _exit(99);                                \
  } while (0)

/* Makes `table` point to a copy of its functions, which the caller then changes, and keeps the original in `real`. */
#define WRAP(table, real) (real = *(table), (table) = memcpy(malloc(sizeof real), &real, sizeof real))

void wrap_registration(struct fid_domain *domain);
/* Checks the descriptor of a local buffer, and returns the address at which the NIC reaches the buffer. */
void *check_local(void *descriptor, const void *at, size_t bytes, uint64_t access);
/* Turns a peer's key and address into the underlying provider's. */
struct fi_rma_iov translate(struct fi_rma_iov remote);
/* The number of open regions that are bound to `endpoint`. */
int regions_of(struct fid *endpoint);

/* FI_OPT_CUDA_API_PERMITTED. */
extern bool may_call_cuda;
void wrap_endpoint(struct fid_ep *endpoint);
/* Sends some of the messages and writes that are being held back for endpoints of `queue`. Returns whether any are left. */
bool release_held(struct fid *queue);

/* Looks `at` up in the registration cache, or adds it. */
void use_cache(void *at, size_t bytes);
