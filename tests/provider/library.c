/* The functions that libfabric exports. Data moves by the real library's TCP provider, under the name of the role. */
#include "strict.h"

#include <dlfcn.h>

#define NICS 4

static const struct role roles[] = {
    {"verbs", "verbs;ofi_rxm", "mlx5_%d", FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY, 256, 1 << 30, true, true, true},
    {"efa", "efa", "efa_%d-rdm", FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY, 32, 8 << 10, true, false, false},
    {"cxi", "cxi", "cxi%d", FI_MR_ENDPOINT | FI_MR_ALLOCATED | FI_MR_PROV_KEY, 192, 1 << 30, true, false, false},
};
const struct role *role;
pthread_mutex_t strict_lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;

static void *library;
#define REAL(name) ((typeof(&name))dlsym(library, #name))

__attribute__((constructor)) static void load(void) {
  const char *name = getenv("STRICT_ROLE"), *path = getenv("STRICT_LIBFABRIC");
  for (size_t i = 0; name && i < sizeof roles / sizeof *roles; i++)
    if (!strcmp(name, roles[i].name)) role = &roles[i];
  RULE(role && path && (library = dlopen(path, RTLD_NOW)), "set STRICT_ROLE and STRICT_LIBFABRIC");
}

uint32_t fi_version(void) { return needs_dma_buf() ? FI_VERSION(1, 20) : REAL(fi_version)(); }
const char *fi_strerror(int code) { return REAL(fi_strerror)(code); }
struct fi_info *fi_dupinfo(const struct fi_info *info) { return REAL(fi_dupinfo)(info); }
void fi_freeinfo(struct fi_info *info) { REAL(fi_freeinfo)(info); }

/* The real configuration, which is on the interface STRICT_INTERFACE. */
static struct fi_info *underlying;

int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags, const struct fi_info *hints, struct fi_info **list) {
  LOCKED;
  *list = NULL;
  uint64_t hmem = hints->caps & FI_HMEM;
  int mr_mode = role->mr_mode | (hmem ? FI_MR_HMEM : 0);
  if ((hmem && !getenv("STRICT_HMEM")) || mr_mode & ~hints->domain_attr->mr_mode) return -FI_ENODATA;
  if (!underlying) {
    struct fi_info *asked = fi_dupinfo(hints);
    asked->domain_attr->name = strdup(getenv("STRICT_INTERFACE"));
    asked->caps &= ~FI_HMEM;
    asked->addr_format = FI_SOCKADDR_IN;
    if (version > REAL(fi_version)()) version = REAL(fi_version)();
    RULE(!REAL(fi_getinfo)(version, node, service, flags, asked, &underlying), "libfabric has no provider for it to use");
  }
  for (int nic = NICS; nic-- > 0;) {
    struct fi_info *info = fi_dupinfo(underlying);
    RULE(asprintf(&info->domain_attr->name, role->domain_format, nic) > 0, "it has no memory");
    info->fabric_attr->prov_name = strdup(role->provider);
    info->caps |= FI_REMOTE_COMM | hmem;
    info->domain_attr->mr_mode = mr_mode;
    info->tx_attr->inject_size = role->inject_bytes;
    info->ep_attr->max_msg_size = 1 << 30;
    info->next = *list;
    *list = info;
  }
  return 0;
}

static struct fi_ops_fabric real_fabric;
static struct fi_ops_domain real_domain;
static struct fi_ops_cq real_queue;

static ssize_t read_queue(struct fid_cq *queue, void *entries, size_t count) {
  LOCKED;
  release_held(&queue->fid);
  return real_queue.read(queue, entries, count);
}

static int try_wait(struct fid_fabric *fabric, struct fid **queues, int count) {
  LOCKED;
  return release_held(queues[0]) ? -FI_EAGAIN : real_fabric.trywait(fabric, queues, count);
}

static int open_queue(struct fid_domain *domain, struct fi_cq_attr *attr, struct fid_cq **queue, void *context) {
  LOCKED;
  int status = real_domain.cq_open(domain, attr, queue, context);
  if (!status) WRAP((*queue)->ops, real_queue)->read = read_queue;
  return status;
}

static int open_endpoint(struct fid_domain *domain, struct fi_info *info, struct fid_ep **endpoint, void *context) {
  LOCKED;
  struct fi_info *real = fi_dupinfo(underlying);
  real->tx_attr->op_flags = info->tx_attr->op_flags;
  int status = real_domain.endpoint(domain, real, endpoint, context);
  if (!status) wrap_endpoint(*endpoint);
  return status;
}

static int open_domain(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **domain, void *context) {
  LOCKED;
  (void)info;
  int status = real_fabric.domain(fabric, underlying, domain, context);
  if (status) return status;
  WRAP((*domain)->ops, real_domain)->cq_open = open_queue;
  (*domain)->ops->endpoint = open_endpoint;
  wrap_registration(*domain);
  return 0;
}

int fi_fabric(struct fi_fabric_attr *attr, struct fid_fabric **fabric, void *context) {
  LOCKED;
  (void)attr;
  int status = REAL(fi_fabric)(underlying->fabric_attr, fabric, context);
  if (status) return status;
  WRAP((*fabric)->ops, real_fabric)->domain = open_domain;
  (*fabric)->ops->trywait = try_wait;
  return 0;
}
