// The CUDA C++ versions of src/kernels/calls.rs. -DKERNEL=NAME selects the one to compile.
#include "parity.h"

enum Call { Put, PutNbi, PutSignal, PutSignalNbi, Iput, Get, GetNbi, Iget, Broadcast, Fcollect, Alltoall, Alltoallv, Reduce, ReduceScatter };

struct Case {
  size_t call, choice, dst[2], src[2], dst_stride, src_stride, count, units, pool, log;
};

struct Params {
  Team team;
  size_t scope;
  View<Case> cases;
  View<uint4> work, pool, log;
  uint64_t *signal;
  View<size_t> offsets;
};

// The operands of one call. Lengths count elements of the type that the called function takes.
struct Operands {
  Scope scope;
  nvshmem_team_t team;
  int peer, choice;
  void *dst, *src;
  size_t len, dst_len, src_len, dst_stride, src_stride, *sent, *received;
  uint64_t *signal;
};

// Keeps a call from being inlined, since the assembler's time is superlinear in a function's size.
template <class F> __device__ __noinline__ void apart(F call) { call(); }

#define MAKE(name, ...) apart([=] { AT_SCOPE(o.scope, name, __VA_ARGS__); }); break
#define TRANSFERS(T, prefix, suffix) \
  case Put: MAKE(prefix##put##suffix, (T *)o.dst, (T *)o.src, o.len, o.peer); \
  case PutNbi: MAKE(prefix##put##suffix##_nbi, (T *)o.dst, (T *)o.src, o.len, o.peer); \
  case PutSignal: MAKE(prefix##put##suffix##_signal, (T *)o.dst, (T *)o.src, o.len, o.signal, 1, NVSHMEM_SIGNAL_SET, o.peer); \
  case PutSignalNbi: MAKE(prefix##put##suffix##_signal_nbi, (T *)o.dst, (T *)o.src, o.len, o.signal, 1, NVSHMEM_SIGNAL_ADD, o.peer); \
  case Get: MAKE(prefix##get##suffix, (T *)o.dst, (T *)o.src, o.len, o.peer); \
  case GetNbi: MAKE(prefix##get##suffix##_nbi, (T *)o.dst, (T *)o.src, o.len, o.peer);
#define STRIDED(T, prefix, suffix) \
  case Iput: MAKE(prefix##iput##suffix, (T *)o.dst, (T *)o.src, o.dst_stride, o.src_stride, o.len, o.peer); \
  case Iget: MAKE(prefix##iget##suffix, (T *)o.dst, (T *)o.src, o.dst_stride, o.src_stride, o.len, o.peer);
#define COLLECTIVES(T, prefix, suffix) \
  case Broadcast: MAKE(prefix##broadcast##suffix, o.team, (T *)o.dst, (T *)o.src, o.len, o.choice); \
  case Fcollect: MAKE(prefix##fcollect##suffix, o.team, (T *)o.dst, (T *)o.src, o.len); \
  case Alltoall: MAKE(prefix##alltoall##suffix, o.team, (T *)o.dst, (T *)o.src, o.len);
#define UNEVEN(T, name) \
  case Alltoallv: \
    apart([=] { \
      (o.scope == Thread ? nvshmemx_##name##_alltoallv(UNEVEN_OPERANDS(T)) \
       : o.scope == Warp ? nvshmemx_##name##_alltoallv_warp(UNEVEN_OPERANDS(T)) \
                         : nvshmemx_##name##_alltoallv_block(UNEVEN_OPERANDS(T))); \
    }); \
    break;
#define UNEVEN_OPERANDS(T) o.team, (T *)o.dst, o.dst_len, o.received, (T *)o.src, o.src_len, o.sent
#define OPERATOR(T, name, choice) \
  case Reduce + 2 * choice: MAKE(name##_reduce, o.team, (T *)o.dst, (T *)o.src, o.len); \
  case ReduceScatter + 2 * choice: MAKE(name##_reducescatter, o.team, (T *)o.dst, (T *)o.src, o.len);
#ifdef SUMS_ONLY
#define FLOAT(T, name) OPERATOR(T, name##_sum, 0)
#else
#define FLOAT(T, name) OPERATOR(T, name##_sum, 0) OPERATOR(T, name##_prod, 1) OPERATOR(T, name##_min, 2) OPERATOR(T, name##_max, 3)
#endif
#define INTEGER(T, name) FLOAT(T, name) OPERATOR(T, name##_and, 4) OPERATOR(T, name##_or, 5) OPERATOR(T, name##_xor, 6)

// Each type's calls. `unit` is the size of the elements in which `call` counts.
#define NUMBER(kernel, T, name, OPERATORS) \
  struct kernel { \
    static constexpr size_t size = sizeof(T); \
    static DEVICE size_t unit(int) { return size; } \
    static DEVICE void make(int call, Operands o) { \
      switch (call) { TRANSFERS(T, name##_, ) STRIDED(T, name##_, ) COLLECTIVES(T, name##_, ) UNEVEN(T, name) OPERATORS(T, name) } \
    } \
  };
NUMBER(calls_u8, uint8_t, uint8, INTEGER)
NUMBER(calls_i8, int8_t, int8, INTEGER)
NUMBER(calls_u16, unsigned short, ushort, INTEGER)
NUMBER(calls_i16, short, short, INTEGER)
NUMBER(calls_u32, uint32_t, uint32, INTEGER)
NUMBER(calls_i32, int, int, INTEGER)
NUMBER(calls_u64, size_t, size, INTEGER)
NUMBER(calls_i64, long long, longlong, INTEGER)
NUMBER(calls_f16, __half, half, FLOAT)
NUMBER(calls_bf16, __nv_bfloat16, bfloat16, FLOAT)
NUMBER(calls_f32, float, float, FLOAT)
NUMBER(calls_f64, double, double, FLOAT)

struct calls_u128 {
  static constexpr size_t size = 16;
  static DEVICE size_t unit(int call) { return call < Broadcast ? size : 1; }
  static DEVICE void make(int call, Operands o) {
    switch (call) { TRANSFERS(void, , 128) STRIDED(void, , 128) COLLECTIVES(void, , mem) UNEVEN(char, char) }
  }
};

struct calls_rgb {
  static constexpr size_t size = 3;
  static DEVICE size_t unit(int) { return 1; }
  static DEVICE void make(int call, Operands o) {
    switch (call) { TRANSFERS(void, , mem) COLLECTIVES(void, , mem) UNEVEN(char, char) }
    // One colour at a time.
    o.len /= size, o.dst_stride *= size, o.src_stride *= size;
    for (int colour = 0; colour < size; colour++, o.dst = (char *)o.dst + 1, o.src = (char *)o.src + 1)
      switch (call) { STRIDED(void, , 8) }
  }
};

DEVICE size_t uneven_offset(size_t len, size_t round, size_t sender, size_t receiver, size_t members) {
  size_t offset = 0;
  EACH(to, receiver) offset += (round * 7 + sender * 13 + to * 5) % (len / members + 1);
  return offset;
}

DEVICE void copy(uint4 *dst, const uint4 *src, size_t units) {
  for (size_t i = thread_rank(); i < units; i += block_size()) dst[i] = src[i];
}

template <class Calls> DEVICE void make(const Params &p, Group group, size_t round) {
  const Case &c = p.cases[round];
  nvshmem_team_t team = p.team.handle();
  size_t me = nvshmem_team_my_pe(team), members = nvshmem_team_n_pes(team), scale = Calls::size / Calls::unit(c.call);
  int peer = nvshmem_team_translate_pe(team, (me + c.choice) % members, NVSHMEM_TEAM_WORLD);
  size_t *sent = p.offsets.at, *received = sent + members + 1;
  auto offset = [&](size_t from, size_t to) { return scale * uneven_offset(c.src[1], round, from, to, members); };
  if (c.call == Alltoallv)
    for (size_t to = group.rank(); to <= members; to += group.size()) sent[to] = offset(me, to);
  char *work = (char *)p.work.at;
  Calls::make(c.call + (c.call >= Reduce ? 2 * c.choice : 0),
              {group.scope, team, peer, int(c.choice), work + c.dst[0] * Calls::size, work + c.src[0] * Calls::size, scale * c.count,
               scale * c.dst[1], scale * c.src[1], c.dst_stride, c.src_stride, sent, received, p.signal});
  if (c.call == Alltoallv) {
    size_t from = group.rank() % members;
    assert(received[0] == 0 && received[from + 1] - received[from] == offset(from, me + 1) - offset(from, me));
  } else if (c.call == PutSignal || c.call == PutSignalNbi) {
    // Only the signal tells the receiver that the data has arrived.
    if (group.rank() == 0) {
      nvshmem_signal_wait_until(p.signal, NVSHMEM_CMP_EQ, 1);
      nvshmemx_signal_op(p.signal, 0, NVSHMEM_SIGNAL_SET, nvshmem_my_pe());
    }
    AT_SCOPE(group.scope, quiet);
  } else if (c.call < Broadcast) {
    AT_SCOPE(group.scope, barrier, team);
  }
}

template <class Calls> DEVICE void run(const Params &p) {
  Group group(p.scope);
  nvshmem_team_t team = p.team.handle();
  if (blockIdx.x || team == NVSHMEM_TEAM_INVALID) return;
  EACH(round, p.cases.len) {
    const Case &c = p.cases[round];
    // One PE is late into the call, or late to read its result.
    auto dawdle = [&](size_t phase) {
      if (round % 16 == phase && round / 16 % p.team.size == p.team.rank && thread_rank() == 0) lag(20);
      __syncthreads();
    };
    dawdle(3);
    copy(p.work.at, &p.pool[c.pool], c.units);
    if (c.call < Broadcast) nvshmemx_team_sync_block(team);
    else if (group.scope != Block) __syncthreads();
    if (group.scope == Block || (group.scope == Warp ? thread_rank() / 32 == round % ((block_size() + 31) / 32) : thread_rank() == round % block_size()))
      make<Calls>(p, group, round);
    dawdle(11);
    copy(&p.log[c.log], p.work.at, c.units);
  }
}

#define CALLS(name) PARITY_KERNEL(name, Params) { run<name>(launch.params); }
CALLS(KERNEL)
