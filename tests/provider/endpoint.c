/* Operations: limits of size, FI_EAGAIN, and messages and writes that are delivered out of order. */
#include "strict.h"

/* Options that older headers lack. */
#define OPT_MAX_MSG_SIZE 12
#define OPT_CUDA_API_PERMITTED 10

/* A message or a write that is being held back. An injected message has no context, and is a copy. */
struct held {
  struct fid_ep *endpoint;
  fi_addr_t to;
  void *context;
  const void *at;
  size_t bytes;
  struct held *next;
  /* A write has flags. */
  uint64_t flags, data;
  struct fi_rma_iov remote;
  char copy[];
};
static struct held *all_held;

/* The completion queue of each endpoint. */
static struct {
  struct fid *endpoint, *queue;
} bindings[64];
static int bound;
bool may_call_cuda = true;

static struct fi_ops real_fid;
static struct fi_ops_ep real_ep;
static struct fi_ops_msg real_msg;
static struct fi_ops_rma real_rma;

static bool one_in(int count) {
  static unsigned seed = 1;
  return rand_r(&seed) % count == 0;
}

static ssize_t post(struct held *it, bool is_read) {
  struct iovec local = {(void *)it->at, it->bytes};
  void *none = NULL;
  struct fi_msg_rma rma = {&local, &none, 1, it->to, &it->remote, 1, it->context, it->data};
  if (it->flags) return (is_read ? real_rma.readmsg : real_rma.writemsg)(it->endpoint, &rma, it->flags);
  return it->context ? real_msg.send(it->endpoint, it->at, it->bytes, NULL, it->to, it->context) : real_msg.inject(it->endpoint, it->at, it->bytes, it->to);
}

static ssize_t post_or_hold(struct held it) {
  if (one_in(8)) return -FI_EAGAIN;
  if (!one_in(3)) return post(&it, false);
  struct held *message = malloc(sizeof *message + (it.context ? 0 : it.bytes));
  *message = it;
  if (!it.context) message->at = memcpy(message->copy, it.at, it.bytes);
  message->next = all_held;
  all_held = message;
  return 0;
}

bool release_held(struct fid *queue) {
  bool has_more = false;
  for (struct held **link = &all_held, *message; (message = *link);) {
    bool is_ours = false;
    for (int i = 0; i < bound; i++) is_ours |= bindings[i].queue == queue && bindings[i].endpoint == &message->endpoint->fid;
    if (is_ours && one_in(2) && post(message, false) != -FI_EAGAIN) {
      *link = message->next;
      free(message);
    } else {
      has_more |= is_ours;
      link = &message->next;
    }
  }
  return has_more;
}

static ssize_t send_message(struct fid_ep *endpoint, const void *at, size_t bytes, void *descriptor, fi_addr_t to, void *context) {
  LOCKED;
  RULE(context, "a send has no context");
  RULE(bytes <= role->message_bytes, "a message has %zu bytes, and the limit is %zu", bytes, role->message_bytes);
  check_local(descriptor, at, bytes, FI_SEND);
  return post_or_hold((struct held){.endpoint = endpoint, .to = to, .context = context, .at = at, .bytes = bytes});
}

static ssize_t inject_message(struct fid_ep *endpoint, const void *at, size_t bytes, fi_addr_t to) {
  LOCKED;
  RULE(bytes <= role->inject_bytes, "an injected message has %zu bytes, and the limit is %zu", bytes, role->inject_bytes);
  return post_or_hold((struct held){.endpoint = endpoint, .to = to, .at = at, .bytes = bytes});
}

static ssize_t receive_message(struct fid_ep *endpoint, void *at, size_t bytes, void *descriptor, fi_addr_t from, void *context) {
  LOCKED;
  check_local(descriptor, at, bytes, FI_RECV);
  return one_in(8) ? -FI_EAGAIN : real_msg.recv(endpoint, at, bytes, NULL, from, context);
}

static ssize_t transfer(struct fid_ep *endpoint, const struct fi_msg_rma *message, uint64_t flags, bool is_write) {
  LOCKED;
  RULE(!(flags & FI_REMOTE_CQ_DATA) || (is_write && role->has_immediate_data), "an RMA operation has immediate data");
  size_t bytes = message->msg_iov->iov_len;
  void *at = check_local(message->desc[0], message->msg_iov->iov_base, bytes, is_write ? FI_WRITE : FI_READ);
  struct held it = {endpoint, message->addr, message->context, at, bytes, NULL, flags, message->data, translate(*message->rma_iov)};
  return is_write ? post_or_hold(it) : one_in(8) ? -FI_EAGAIN : post(&it, true);
}

static ssize_t write_memory(struct fid_ep *endpoint, const struct fi_msg_rma *message, uint64_t flags) { return transfer(endpoint, message, flags, true); }
static ssize_t read_memory(struct fid_ep *endpoint, const struct fi_msg_rma *message, uint64_t flags) { return transfer(endpoint, message, flags, false); }

static int get_option(fid_t endpoint, int level, int name, void *value, size_t *size) {
  (void)endpoint;
  if (level != FI_OPT_ENDPOINT || name != OPT_MAX_MSG_SIZE || *size < sizeof(size_t)) return -FI_ENOPROTOOPT;
  *(size_t *)value = role->message_bytes;
  return 0;
}

static int set_option(fid_t endpoint, int level, int name, const void *value, size_t size) {
  (void)endpoint;
  if (level != FI_OPT_ENDPOINT || name != OPT_CUDA_API_PERMITTED || size != sizeof(bool)) return -FI_ENOPROTOOPT;
  may_call_cuda = *(const bool *)value;
  return 0;
}

static int bind_endpoint(struct fid *endpoint, struct fid *other, uint64_t flags) {
  LOCKED;
  if (other->fclass == FI_CLASS_CQ) {
    RULE(bound < (int)(sizeof bindings / sizeof *bindings), "a process has too many endpoints");
    bindings[bound].endpoint = endpoint;
    bindings[bound++].queue = other;
  }
  return real_fid.bind(endpoint, other, flags);
}

static int close_endpoint(struct fid *endpoint) {
  LOCKED;
  RULE(!regions_of(endpoint), "an endpoint is closed before its regions");
  for (struct held **link = &all_held; *link;)
    if (&(*link)->endpoint->fid == endpoint) *link = (*link)->next;
    else link = &(*link)->next;
  return real_fid.close(endpoint);
}

void wrap_endpoint(struct fid_ep *endpoint) {
  WRAP(endpoint->fid.ops, real_fid)->bind = bind_endpoint;
  endpoint->fid.ops->close = close_endpoint;
  WRAP(endpoint->ops, real_ep)->getopt = get_option;
  endpoint->ops->setopt = set_option;
  WRAP(endpoint->msg, real_msg)->send = send_message;
  endpoint->msg->inject = inject_message;
  endpoint->msg->recv = receive_message;
  WRAP(endpoint->rma, real_rma)->writemsg = write_memory;
  endpoint->rma->readmsg = read_memory;
}
