// The CUDA C++ versions of the kernels in src/kernels/{atomics,waits,basics}.rs that communicate.
#include "parity.h"

template <class T> struct Script {
  View<T> words;
  size_t stride;
  View<uint8_t> ops;
  View<T[2]> operands;
  View<T> fetched;
  size_t to;
};

#define UPDATES(op, first, prefix) \
  case first: prefix##_atomic_##op(word, value, to); break; \
  case first + 1: *fetched = prefix##_atomic_fetch_##op(word, value, to); break;
#define FLOAT(name) UPDATES(add, 3, nvshmemx_##name)
#define INTEGER(name) \
  case 5: *fetched = nvshmem_##name##_atomic_compare_swap(word, expected, value, to); break; \
  case 6: nvshmem_##name##_atomic_inc(word, to); break; \
  case 7: nvshmem_##name##_atomic_fetch_inc_nbi(fetched, word, to), nvshmem_quiet(); break; \
  UPDATES(add, 3, nvshmem_##name) UPDATES(and, 8, nvshmem_##name) UPDATES(or, 10, nvshmem_##name) \
  UPDATES(xor, 12, nvshmem_##name) UPDATES(min, 14, nvshmemx_##name) UPDATES(max, 16, nvshmemx_##name)
#define ATOMICS(kernel, T, name, MORE) \
  PARITY_KERNEL(kernel, Script<T>) { \
    auto [words, stride, ops, operands, log, to] = launch.params; \
    for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < ops.len; i += gridDim.x * blockDim.x) { \
      T *word = &words[i * stride % words.len], *fetched = &log[i], value = operands[i][0]; \
      [[maybe_unused]] T expected = operands[i][1]; \
      switch (ops[i]) { \
      case 0: *fetched = nvshmem_##name##_atomic_fetch(word, to); break; \
      case 1: nvshmem_##name##_atomic_set(word, value, to); break; \
      case 2: *fetched = nvshmem_##name##_atomic_swap(word, value, to); break; \
      MORE(name) \
      } \
    } \
  }
ATOMICS(atomics_u32, unsigned, uint, INTEGER)
ATOMICS(atomics_i32, int32_t, int32, INTEGER)
ATOMICS(atomics_u64, uint64_t, uint64, INTEGER)
ATOMICS(atomics_i64, long, long, INTEGER)
ATOMICS(atomics_f16, __half, half, FLOAT)
ATOMICS(atomics_bf16, __nv_bfloat16, bfloat16, FLOAT)
ATOMICS(atomics_f32, float, float, FLOAT)
ATOMICS(atomics_f64, double, double, FLOAT)

struct Locked {
  uint32_t *lock;
  uint64_t *counter;
  uint32_t rounds;
};

PARITY_KERNEL(locked_count, Locked) {
  auto [lock, counter, rounds] = launch.params;
  EACH(round, rounds) {
    while (nvshmem_uint32_atomic_compare_swap(lock, 0, 1, 0)) {}
    uint64_t value;
    nvshmem_uint64_get(&value, counter, 1, 0);
    value++;
    nvshmem_uint64_put(counter, &value, 1, 0);
    nvshmem_fence();
    nvshmem_uint32_atomic_set(lock, 0, 0);
  }
}

constexpr size_t WORDS = 5, LOGGED = 4 + WORDS;

template <class T> struct Rounds {
  View<T> words, before, after, values;
  View<int> status;
  View<size_t> log;
};

// A call on all the words, with a value for each or with one for all.
#define ON_ALL(call, ...) (vector ? call##_vector(words.at, WORDS, ##__VA_ARGS__, excluded, cmp, value) : call(words.at, WORDS, ##__VA_ARGS__, excluded, cmp, *value))
#define WAITS(kernel, T, name) \
  PARITY_KERNEL(kernel, Rounds<T>) { \
    auto [words, before, after, values, status, log] = launch.params; \
    const int cmps[] = {NVSHMEM_CMP_EQ, NVSHMEM_CMP_NE, NVSHMEM_CMP_GT, NVSHMEM_CMP_LE, NVSHMEM_CMP_LT, NVSHMEM_CMP_GE}; \
    EACH(round, status.len / WORDS) { \
      size_t at = round * WORDS, *tested = &log[2 * round * LOGGED], *waited = tested + LOGGED; \
      int cmp = cmps[round % 6], vector = round / 6 % 2, *excluded = &status[at]; \
      T *value = &values[at]; \
      if (threadIdx.x == 0) { \
        EACH(i, WORDS) name##_atomic_set(&words[i], before[at + i], nvshmem_my_pe()); \
        tested[0] = name##_test(words.at, cmp, *value); \
        tested[1] = ON_ALL(name##_test_all); \
        tested[2] = ON_ALL(name##_test_any); \
        tested[3] = ON_ALL(name##_test_some, tested + 4); \
      } \
      nvshmemx_barrier_all_block(); \
      if (threadIdx.x == 0) { \
        switch (round / 12 % 4) { \
        case 0: name##_wait_until(words.at, cmp, *value), waited[0] = words[0] == after[at]; break; \
        case 1: ON_ALL(name##_wait_until_all); break; \
        case 2: waited[2] = ON_ALL(name##_wait_until_any); break; \
        case 3: waited[3] = ON_ALL(name##_wait_until_some, waited + 4); \
        } \
        EACH(i, WORDS) waited[1] |= name##_test(&words[i], cmp, value[vector * i]) << i; \
      } else if (threadIdx.x == 32) { \
        EACH(i, WORDS) lag(3), name##_atomic_set(&words[i], after[at + i], next_pe()); \
      } \
      nvshmemx_barrier_all_block(); \
    } \
  }
WAITS(waits_u32, uint32_t, nvshmem_uint32)
WAITS(waits_i32, int, nvshmem_int)
WAITS(waits_u64, unsigned long long, nvshmem_ulonglong)
WAITS(waits_i64, int64_t, nvshmem_int64)

struct Picks {
  View<uint32_t> words, picks;
};

PARITY_KERNEL(pick_any, Picks) {
  auto [words, picks] = launch.params;
  EACH(i, 2000) picks[nvshmem_uint32_wait_until_any(words.at, words.len, nullptr, NVSHMEM_CMP_EQ, 0)]++;
}

struct Messages {
  size_t scope;
  View<uint64_t> inbox, signals;
  uint64_t *stale, rounds;
};

PARITY_KERNEL(pass_messages, Messages) {
  auto [scope, inbox, signals, stale, rounds] = launch.params;
  Group group(scope);
  int me = nvshmem_my_pe(), previous = (me + nvshmem_n_pes() - 1) % nvshmem_n_pes();
  uint64_t *arrived = &signals[0], *read = &signals[1];
  for (uint64_t round = 1; round <= rounds && !blockIdx.x; round++) {
    for (size_t i = group.rank(); i < inbox.len; i += group.size()) nvshmem_uint64_p(&inbox[i], round << 32 | i, next_pe());
    round % 2 ? AT_SCOPE(group.scope, quiet) : AT_SCOPE(group.scope, fence);
    if (group.rank() == group.size() - 1) {
      nvshmemx_signal_op(arrived, round % 3 ? 1 : round, round % 3 ? NVSHMEM_SIGNAL_ADD : NVSHMEM_SIGNAL_SET, next_pe());
      if (round % 5) nvshmem_signal_wait_until(arrived, NVSHMEM_CMP_GE, round);
      else while (nvshmem_signal_fetch(arrived) < round) {}
    }
    group.join();
    uint64_t wrong = 0;
    for (size_t i = group.rank(); i < inbox.len; i += group.size()) wrong += inbox[i] != (round << 32 | i);
    nvshmem_uint64_atomic_add(stale, wrong, me);
    AT_SCOPE(group.scope, fence);
    if (group.rank() == 0) {
      nvshmemx_signal_op(read, round, NVSHMEM_SIGNAL_SET, previous);
      nvshmem_signal_wait_until(read, NVSHMEM_CMP_GE, round);
    }
    group.join();
  }
}

struct Queries {
  Team team;
  View<ptrdiff_t> log;
};

PARITY_KERNEL(queries, Queries) {
  auto log = launch.params.log;
  nvshmem_team_t team = launch.params.team.published(0), world = NVSHMEM_TEAM_WORLD;
  int pes = nvshmem_n_pes(), rank = nvshmem_team_my_pe(team), size = nvshmem_team_n_pes(team);
  // Outside the team, C returns -1 where Rust returns 0.
  bool is_outside = rank == -1 && size == -1;
  int values[] = {nvshmem_my_pe(), pes, nvshmem_team_my_pe(world), nvshmem_team_n_pes(world), !is_outside, rank + is_outside, size + is_outside};
  EACH(i, 7) log[i] = values[i];
  EACH(i, pes + 1) {
    log[8 + i] = nvshmem_team_translate_pe(team, i, world);
    log[9 + pes + i] = nvshmem_team_translate_pe(world, i, team);
  }
}

struct TwoTeams {
  Team teams[2];
  View<uint64_t> data;
  uint32_t rounds;
};

PARITY_KERNEL(two_teams, TwoTeams) {
  uint64_t *ours = &launch.params.data[blockIdx.x];
  EACH(round, launch.params.rounds) nvshmemx_uint64_sum_reduce_block(launch.params.teams[blockIdx.x].published(blockIdx.x), ours, ours, 1);
}

struct Triples {
  View<uint16_t[3]> data, log;
};

PARITY_KERNEL(single_elements, Triples) {
  auto [data, log] = launch.params;
  uint16_t me = nvshmem_my_pe(), sent[4][3], got[4][3];
  auto theirs = (uint16_t(*)[3])nvshmem_ptr(data.at, next_pe());
  EACH(i, 4) sent[i][0] = me, sent[i][1] = i, sent[i][2] = 1;
  nvshmem_putmem(data[2], sent[2], 2 * sizeof *sent, next_pe());
  EACH(k, 3) {
    nvshmem_uint16_p(&data[0][k], sent[0][k], next_pe());
    if (theirs) theirs[1][k] = sent[1][k];
    else nvshmem_uint16_p(&data[1][k], sent[1][k], next_pe());
    log[1][k] = theirs ? theirs[5][k] : nvshmem_uint16_g(&data[5][k], next_pe());
    nvshmem_iget16(&got[0][k], &data[6][k], 9, 3, 2, next_pe());
    log[0][k] = nvshmem_uint16_g(&data[4][k], next_pe()), log[2][k] = got[0][k], log[3][k] = got[3][k];
  }
}

struct Copy {
  View<uint32_t> dst, src;
};

PARITY_KERNEL(through_shared, Copy) {
  extern __shared__ uint32_t dynamic[];
  uint32_t bytes;
  asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(bytes));
  uint32_t *last = dynamic + bytes / 4 - 96, first = blockIdx.x * 96;
  last[threadIdx.x] = launch.params.src[first + 95 - threadIdx.x] + 1000000 + bytes / 4;
  nvshmemx_uint32_put_block(&launch.params.dst[first], last, 96, next_pe());
}

struct Flagged {
  uint32_t *flag;
  View<uint32_t> data;
};

PARITY_KERNEL(set_flag, uint32_t *) { nvshmem_uint32_atomic_set(launch.params, 1, nvshmem_my_pe()); }

PARITY_KERNEL(double_when_set, Flagged) {
  auto [flag, data] = launch.params;
  nvshmem_uint32_wait_until(flag, NVSHMEM_CMP_EQ, 1);
  EACH(i, data.len) data[i] *= 2;
}
