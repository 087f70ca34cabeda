/* Memory regions: keys of the provider's choosing, local descriptors, and binding to an endpoint. */
#include "strict.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <sys/uio.h>

/* A key has the underlying provider's key above the region's address, so that a peer can find the offset. */
#define ADDRESS_BITS 47

/* FI_MR_DMABUF and its structure, which older headers lack. */
#define MR_DMABUF (1ull << 40)
struct dma_buf {
  int fd;
  uint64_t offset;
  size_t len;
  char *base_addr;
};

struct region {
  struct fid_mr mr;
  /* Only a region that peers may access has one. */
  struct fid_mr *real;
  /* The NIC reaches GPU memory through a mapping of its own, and host memory at `at`. */
  char *at, *mapping;
  size_t bytes;
  uint64_t access, key;
  struct fid *endpoint;
  struct region *next;
};
static struct region *regions;
static struct fi_ops_mr real_ops;

static int close_region(struct fid *fid) {
  LOCKED;
  struct region **link = &regions, *region = (struct region *)fid;
  while (*link && *link != region) link = &(*link)->next;
  RULE(*link, "a region is closed twice");
  *link = region->next;
  int status = region->real ? fi_close(&region->real->fid) : 0;
  if (region->mapping != region->at) munmap(region->mapping, region->bytes);
  free(region);
  return status;
}

static int bind_region(struct fid *fid, struct fid *endpoint, uint64_t flags) {
  RULE(role->mr_mode & FI_MR_ENDPOINT && !flags, "a region is bound without FI_MR_ENDPOINT, or with flags");
  ((struct region *)fid)->endpoint = endpoint;
  return 0;
}

static int enable_region(struct fid *fid, int command, void *argument) {
  struct region *region = (struct region *)fid;
  RULE(command == FI_ENABLE && !argument && region->endpoint, "a region is enabled before it is bound");
  region->mr.key = region->key;
  return 0;
}

static struct fi_ops region_ops = {.size = sizeof region_ops, .close = close_region, .bind = bind_region, .control = enable_region};

static bool is_writable(const char *at) {
  unsigned long start, end;
  char permissions[5] = "", line[4096];
  FILE *maps = fopen("/proc/self/maps", "r");
  while (fgets(line, sizeof line, maps) && sscanf(line, "%lx-%lx %4s", &start, &end, permissions) == 3 && end <= (size_t)at) {}
  fclose(maps);
  return permissions[1] == 'w';
}

/* Has the stand-in driver map GPU memory for the NIC. Returns null if it refuses. */
static char *pin(struct iovec memory, int device) {
  int (*call)(char **, void *, size_t, int) = dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), "stand_in_pin");
  char *mapping;
  RULE(getenv("STRICT_HMEM") && call, "GPU memory is registered without FI_HMEM, or without the stand-in driver");
  /* A build of verbs without CUDA claims FI_HMEM, and then refuses. */
  return strcmp(getenv("STRICT_HMEM"), "works") || call(&mapping, memory.iov_base, memory.iov_len, device) ? NULL : mapping;
}

/* The stand-in driver's dma-buf is a file whose position is the start of the memory. */
static char *map(const struct dma_buf *file) {
  RULE(needs_dma_buf() && !may_call_cuda, "a dma-buf is registered before libfabric 1.20, or the provider may call CUDA");
  char *mapping = mmap(NULL, file->len, PROT_READ | PROT_WRITE, MAP_SHARED, file->fd, lseek(file->fd, 0, SEEK_CUR) + file->offset);
  RULE(mapping != MAP_FAILED, "a dma-buf cannot be mapped");
  return mapping;
}

static int register_region(struct fid *domain, const struct fi_mr_attr *attr, uint64_t flags, struct fid_mr **mr) {
  LOCKED;
  static uint64_t serial;
  const struct dma_buf *file = flags & MR_DMABUF ? (const void *)attr->mr_iov : NULL;
  struct iovec memory = file ? (struct iovec){file->base_addr + file->offset, file->len} : attr->mr_iov[0];
  bool is_remote = attr->access & (FI_REMOTE_READ | FI_REMOTE_WRITE);
  bool is_host = attr->iface == FI_HMEM_SYSTEM;
  RULE(attr->iov_count == 1 && (is_host || attr->iface == FI_HMEM_CUDA), "a region is not one range of host or CUDA memory");
  struct iovec mapped = {is_host ? memory.iov_base : file ? map(file) : pin(memory, attr->device.cuda), memory.iov_len};
  if (!mapped.iov_base) return -FI_EFAULT;
  if (role->pins_writable && attr->access == FI_WRITE && !is_writable(memory.iov_base)) return -FI_EFAULT;
  struct region *region = calloc(1, sizeof *region);
  *region = (struct region){.at = memory.iov_base, .mapping = mapped.iov_base, .bytes = memory.iov_len, .access = attr->access};
  if (is_remote) {
    struct fi_mr_attr asked = *attr;
    asked.iface = FI_HMEM_SYSTEM;
    asked.mr_iov = &mapped;
    asked.requested_key = ++serial % (1 << (63 - ADDRESS_BITS));
    RULE(!real_ops.regattr(domain, &asked, 0, &region->real), "libfabric refuses a region");
    region->key = asked.requested_key << ADDRESS_BITS | (size_t)region->at;
    if (role->caches && is_host) use_cache(region->at, region->bytes);
  }
  region->mr.fid.ops = &region_ops;
  region->mr.mem_desc = region;
  region->mr.key = role->mr_mode & FI_MR_ENDPOINT ? FI_KEY_NOTAVAIL : region->key;
  region->next = regions;
  *mr = &(regions = region)->mr;
  return 0;
}

void wrap_registration(struct fid_domain *domain) { WRAP(domain->mr, real_ops)->regattr = register_region; }

void *check_local(void *descriptor, const void *at, size_t bytes, uint64_t access) {
  if (!descriptor && !(role->mr_mode & FI_MR_LOCAL)) return (void *)at;
  struct region *region = regions;
  while (region && region != descriptor) region = region->next;
  RULE(region, "a local buffer has no open region");
  RULE(region->at <= (char *)at && (char *)at + bytes <= region->at + region->bytes, "a local buffer is outside its region");
  RULE(region->access & access, "a local buffer's region is not registered for the operation");
  return region->mapping + ((char *)at - region->at);
}

struct fi_rma_iov translate(struct fi_rma_iov remote) {
  RULE(remote.key != FI_KEY_NOTAVAIL, "a key was read before its region was enabled");
  uint64_t start = role->mr_mode & FI_MR_VIRT_ADDR ? remote.key % (1ull << ADDRESS_BITS) : 0;
  RULE(remote.addr - start < 1ull << 40, "an RMA address does not follow FI_MR_VIRT_ADDR");
  return (struct fi_rma_iov){remote.addr - start, remote.len, remote.key >> ADDRESS_BITS};
}

int regions_of(struct fid *endpoint) {
  int count = 0;
  for (struct region *region = regions; region; region = region->next) count += region->endpoint == endpoint;
  return count;
}
