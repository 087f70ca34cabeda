/* The functions of OpenSHMEM's interface. Each passes its arguments to the core. */
#include "core.h"

struct symheap_direct symheap_direct_1;

/* Runs before the program's own constructors, which may start threads. */
__attribute__((constructor(101))) static void load(void) { symheap_load(); }

/* Rust has no long double. As for the other floats, min and max ignore a NaN and order -0 below 0. */
#define COMBINE(name, result) \
  static void long_double_##name(long double *out, const long double *x, const long double *y, size_t count) { \
    for (size_t i = 0; i < count; i++) { \
      long double a = x[i], b = y[i]; \
      out[i] = result; \
    } \
  }
COMBINE(sum, a + b)
COMBINE(prod, a * b)
COMBINE(min, a != a || b < a || (a == b && __builtin_signbit(b)) ? b : a)
COMBINE(max, a != a || b > a || (a == b && !__builtin_signbit(b)) ? b : a)

/* GENERATED */
