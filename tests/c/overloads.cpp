// C++'s overloads, with a profiler that replaces calls which the header would inline.
#include <mpp/shmem.h>
#include <pshmem.h>

#include <complex>

#include "check.h"

static int profiled;

extern "C" void shmem_long_p(long *dest, long value, int pe) {
  profiled++;
  pshmem_long_p(dest, value, pe);
}

template <class T> static void transfers() {
  static T data[4];
  const T own[2] = {T(me + 1), T(2)};
  shmem_put(data, own, 2, next);
  shmem_ibput(SHMEM_CTX_DEFAULT, data + 2, own, 1, 1, 1, 2, next);
  shmem_barrier_all();
  CHECK(data[2] == T(previous + 1) && shmem_g(data, next) == T(me + 1));
  shmem_sync(SHMEM_TEAM_WORLD);
  shmem_sum_exscan(SHMEM_TEAM_WORLD, data, data, 2);
  CHECK(data[1] == T(2 * me));
}

template <class T> static void complex() {
  static std::complex<T> turn(0, 1);
  shmem_sum_reduce(SHMEM_TEAM_WORLD, &turn, &turn, 1);
  CHECK(turn == std::complex<T>(0, T(pes)));
}

int main(int argc, char **argv) {
  start(argc, argv);
#define RUN(name, T) transfers<T>();
  REAL_TYPES(RUN)
  complex<float>(), complex<double>();
  static long word;
  static uint64_t signal;
  shmem_p(&word, 4, next);
  shmem_fence();
  shmem_signal_add(SHMEM_CTX_DEFAULT, &signal, 1, next);
  shmem_wait_until(&signal, SHMEM_CMP_EQ, 1);
  CHECK(shmem_atomic_fetch_inc(&word, me) == 4 && profiled == 1);
  shmem_pcontrol(1, "more");
  shmem_finalize();
}
