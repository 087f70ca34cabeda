/* Transfers, signals, atomics, waits and locks of every type, through C11's generic names. */
#include "check.h"

static shmem_ctx_t backwards;
static uint64_t *signals, sent;

#define TRANSFERS(name, T) \
  static void transfers_##name(void) { \
    T *buffer = NEW(T, 24), own[12], seen[24], back[12] = {0}; \
    EACH(i, 12) own[i] = (T)(1 + i + me); \
    shmem_p(buffer, own[0], next); \
    shmem_put(buffer + 1, own + 1, 1, next); \
    shmem_put_nbi(backwards, buffer + 2, own + 2, 2, pes - 1 - next); \
    shmem_iput(buffer + 4, own, 2, 3, 3, next); \
    shmem_ibput(backwards, buffer + 10, own, 3, 4, 2, 3, pes - 1 - next); \
    shmem_put(buffer, (T *)NULL, 0, next); \
    shmem_ctx_quiet(backwards); \
    shmem_fence(); \
    shmem_put_signal(buffer + 20, own, 2, signals, 1, SHMEM_SIGNAL_ADD, next); \
    shmem_put_signal_nbi(buffer + 22, own + 2, 1, signals, 2, SHMEM_SIGNAL_ADD, next); \
    sent += 3; \
    CHECK(shmem_signal_wait_until(signals, SHMEM_CMP_GE, sent) == sent); \
    const int from[24] = {1, 2, 3, 4, 1, 0, 4, 0, 7, 0, 1, 2, 0, 5, 6, 0, 9, 10, 0, 0, 1, 2, 3, 0}; \
    LOAD(seen, buffer); \
    EACH(i, 24) CHECK(seen[i] == (T)(from[i] ? from[i] + previous : 0)); \
    shmem_ibget(back, buffer + 10, 4, 3, 2, 3, next); \
    shmem_iget(backwards, back + 2, buffer + 2, 1, 1, 2, pes - 1 - next); \
    shmem_get_nbi(back + 6, buffer + 8, 1, next); \
    shmem_get(back + 7, buffer + 6, 1, next); \
    shmem_pe_quiet(&next, 1); \
    const int got[12] = {1, 2, 3, 4, 5, 6, 7, 4, 9, 10, 0, 0}; \
    EACH(i, 12) CHECK(back[i] == (T)(got[i] ? got[i] + me : 0)); \
    CHECK(shmem_g((const T *)buffer + 3, next) == own[3]); \
    shmem_free(buffer); \
  }
REAL_TYPES(TRANSFERS)

#define ATOMICS(name, T) \
  static void atomics_##name(void) { \
    T *words = NEW(T, 3), *word = words + 1, old[3], seen[3]; \
    shmem_atomic_set(word, 12, next); \
    CHECK(shmem_atomic_fetch_and(word, 10, next) == 12 && shmem_atomic_fetch_or(word, 3, next) == 8); \
    CHECK(shmem_atomic_fetch_xor(backwards, word, 6, pes - 1 - next) == 11); \
    CHECK(shmem_atomic_fetch_add(word, (T)-3, next) == 13 && shmem_atomic_fetch_inc(word, next) == 10); \
    CHECK(shmem_atomic_compare_swap(word, 1, 2, next) == 11 && shmem_cswap(word, 11, 5, next) == 11); \
    shmemx_atomic_min(word, (T)-1, next); \
    CHECK(shmem_atomic_swap(word, 4, next) == ((T)-1 < 5 ? (T)-1 : 5)); \
    shmem_atomic_inc(word, next), shmem_atomic_add(word, 2, next), shmem_atomic_and(word, 6, next); \
    shmem_atomic_or(word, 8, next), shmem_atomic_xor(word, 2, next); \
    shmem_atomic_fetch_add_nbi(old, word, 1, next), shmem_quiet(); \
    shmem_atomic_compare_swap_nbi(old + 1, word, 13, 20, next), shmem_quiet(); \
    shmem_atomic_fetch_nbi(old + 2, word, next), shmem_quiet(); \
    CHECK(old[0] == 12 && old[1] == 13 && old[2] == 20 && shmem_atomic_fetch(word, next) == 20); \
    shmem_atomic_swap_nbi(old, word, 6, next), shmem_quiet(); \
    shmem_atomic_fetch_inc_nbi(old + 1, word, next), shmem_quiet(); \
    shmem_atomic_fetch_and_nbi(old + 2, word, 13, next), shmem_quiet(); \
    CHECK(old[0] == 20 && old[1] == 6 && old[2] == 7); \
    shmem_atomic_fetch_or_nbi(old, word, 3, next), shmem_quiet(); \
    shmem_atomic_fetch_xor_nbi(old + 1, word, 9, next), shmem_quiet(); \
    shmemx_atomic_fetch_min_nbi(old + 2, word, 9, next), shmem_quiet(); \
    CHECK(old[0] == 5 && old[1] == 7 && old[2] == 14); \
    shmemx_atomic_fetch_max_nbi(old, word, 11, next), shmem_quiet(); \
    CHECK(old[0] == 9 && shmemx_atomic_fetch_min(word, 12, next) == 11 && shmemx_atomic_fetch_max(word, 15, next) == 11); \
    shmemx_atomic_max(word, (T)-1, next); \
    CHECK(shmem_swap(word, 1, next) == ((T)-1 < 15 ? 15 : (T)-1) && shmem_fetch(word, next) == 1); \
    shmem_set(word, 30, next), shmem_inc(word, next), shmem_add(word, 4, next); \
    CHECK(shmem_finc(word, next) == 35 && shmem_fadd(word, 4, next) == 36); \
    shmem_wait_until(word, SHMEM_CMP_EQ, 40); \
    LOAD(seen, words); \
    CHECK(seen[0] == 0 && seen[2] == 0); \
    shmem_free(words); \
  }
WORD_TYPES(ATOMICS)

#define WAITS(name, T) \
  static void waits_##name(void) { \
    T *words = NEW(T, 3), limits[3] = {0, 7, 7}; \
    size_t found[3]; \
    const int first_only[3] = {0, 1, 1}, none[3] = {1, 1, 1}; \
    shmem_p(words + 1, (T)-1, next), shmem_fence(), shmem_p(words + 2, 7, next); \
    CHECK(shmem_wait_until_any(words, 3, NULL, SHMEM_CMP_EQ, 7) == 2); \
    CHECK(shmem_test(words + 1, SHMEM_CMP_LT, 1) == ((T)-1 < 1)); \
    CHECK(shmem_test_some_vector(words, 3, found, NULL, SHMEM_CMP_EQ, limits) == 2 && found[0] == 0 && found[1] == 2); \
    CHECK(!shmem_test_all(words, 3, NULL, SHMEM_CMP_EQ, 0) && shmem_test_all(words, 3, first_only, SHMEM_CMP_EQ, 0)); \
    CHECK(shmem_wait_until_any(words, 3, none, SHMEM_CMP_EQ, 9) == SIZE_MAX); \
    CHECK(shmem_wait_until_some((T *)NULL, 0, NULL, NULL, SHMEM_CMP_EQ, 9) == 0); \
    shmem_wait_until_all_vector(words, 3, first_only, SHMEM_CMP_GE, limits); \
    CHECK(shmem_test_any(words, 3, NULL, SHMEM_CMP_EQ, 7) == 2 && shmem_test_any_vector(words, 3, first_only, SHMEM_CMP_NE, limits) == SIZE_MAX); \
    CHECK(shmem_test_some(words, 3, found, NULL, SHMEM_CMP_NE, 0) == 2 && found[0] == 1 && found[1] == 2); \
    CHECK(!shmem_test_all_vector(words, 3, NULL, SHMEM_CMP_EQ, limits) && shmem_test_all_vector(words, 3, first_only, SHMEM_CMP_LE, limits)); \
    CHECK(shmem_wait_until_any_vector(words, 3, NULL, SHMEM_CMP_NE, limits) == 1); \
    CHECK(shmem_wait_until_some_vector(words, 3, found, NULL, SHMEM_CMP_NE, limits) == 1 && found[0] == 1); \
    shmem_barrier_all(); \
    shmem_p(words, 3, next), shmem_##name##_wait(words, 0); \
    CHECK(shmem_g(words, me) == 3); \
    shmem_barrier_all(); \
    shmem_p(words, 8, next), shmem_wait_until_all(words, 3, NULL, SHMEM_CMP_NE, 3); \
    CHECK(shmem_g(words, me) == 8); \
    shmem_free(words); \
  }
WORD_TYPES(WAITS) WAITS(short, short) WAITS(ushort, unsigned short)

static void floats(void) {
  double *sum = NEW(double, 2);
  shmemx_half_t *half = NEW(shmemx_half_t, 2), one = {0x3c00};
  shmemx_atomic_add(sum, 0.5, 0);
  shmem_atomic_set(sum + 1, -2.5, next);
  CHECK(shmem_atomic_swap(sum + 1, 1.0, next) == -2.5);
  shmemx_half_p(half + 1, one, next);
  shmem_fence();
  CHECK(shmemx_atomic_fetch_add(half + 1, one, next).bits == 0x3c00 && shmemx_g(half + 1, next).bits == 0x4000);
  shmemx_bfloat16_t *brain = NEW(shmemx_bfloat16_t, 2), pair[2] = {{0x3f80}, {0x4000}};
  shmemx_put(brain, pair, 2, next);
  shmem_fence();
  CHECK(shmemx_atomic_fetch_add(brain + 1, pair[0], next).bits == 0x4000 && shmemx_atomic_swap(brain, pair[1], next).bits == 0x3f80);
  shmemx_bfloat16_get(pair, brain, 2, next);
  CHECK(pair[0].bits == 0x4000 && pair[1].bits == 0x4040);
  shmem_barrier_all();
  CHECK(shmem_atomic_fetch(sum, 0) == 0.5 * pes);
}

static void sized_and_sessions(void) {
  uint8_t *bytes = NEW(uint8_t, 64), own[64], seen[64];
  EACH(i, 64) own[i] = i + 1;
  shmem_ctx_session_config_t config = {3};
  shmem_ctx_session_start(backwards, SHMEM_CTX_SESSION_BATCH, &config, SHMEM_CTX_SESSION_TOTAL_OPS);
  shmem_ctx_put128(backwards, bytes, own, 1, pes - 1 - next);
  shmem_ctx_ibput16(backwards, bytes + 16, own + 16, 4, 4, 3, 2, pes - 1 - next);
  shmem_ctx_session_stop(backwards);
  shmem_ctx_session_start(SHMEM_CTX_INVALID, 0, NULL, 0);
  shmem_ctx_pe_quiet(backwards, (int[]){pes - 1 - next}, 1);
  shmem_signal_add(backwards, signals + 1, 40, pes - 1 - next);
  shmem_signal_add(signals + 1, 2, next);
  shmem_signal_wait_until(signals + 1, SHMEM_CMP_EQ, 42);
  LOAD(seen, bytes);
  EACH(i, 64) CHECK(seen[i] == (i < 22 || (i >= 24 && i < 30) ? i + 1 : 0));
  shmem_signal_set(signals + 1, 7, me);
  shmem_quiet();
  CHECK(shmem_signal_fetch(signals + 1) == 7);
}

static void locks(void) {
  long *lock = NEW(long, 1), *count = NEW(long, 1);
  EACH(round, 20) {
    if (round % 2) shmem_set_lock(lock);
    else while (shmem_test_lock(lock)) {}
    shmem_p(count, shmem_g(count, 0) + 1, 0);
    shmem_clear_lock(lock);
  }
  shmem_barrier_all();
  CHECK(shmem_g(count, 0) == 20 * pes && shmem_g(lock, 0) == 0);
}

/* The deprecated functions whose names have no type. */
static void untyped_waits(void) {
  long *words = NEW(long, 2);
  shmem_p(words, 1, next), shmem_wait(words, 0);
  CHECK(shmem_g(words, me) == 1);
  shmem_p(words + 1, 2, next), (shmem_wait_until)(words + 1, SHMEM_CMP_GT, 1);
  CHECK(shmem_g(words + 1, me) == 2);
}

int main(int argc, char **argv) {
  start(argc, argv);
  shmem_team_t team, found;
  CHECK(!shmem_team_split_strided(SHMEM_TEAM_WORLD, pes - 1, -1, pes, NULL, 0, &team));
  CHECK(!shmem_team_create_ctx(team, SHMEM_CTX_PRIVATE, &backwards) && !shmem_ctx_get_team(backwards, &found) && found == team);
  EACH(i, pes + 2) CHECK(shmem_pe_accessible(i - 1) == (i > 0 && i <= pes));
  signals = NEW(uint64_t, 2);
#define RUN(name, T) transfers_##name();
  REAL_TYPES(RUN)
#undef RUN
#define RUN(name, T) atomics_##name(), waits_##name();
  WORD_TYPES(RUN)
  waits_short(), waits_ushort(), floats(), sized_and_sessions(), locks(), untyped_waits();
  CHECK(space == SHMEM_SPACE_DEVICE || !mappings_with("libcuda"));
  shmem_finalize();
}
