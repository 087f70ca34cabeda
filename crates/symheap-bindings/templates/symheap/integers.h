/* size_t, ptrdiff_t and the integers of a fixed width. NVRTC has no standard headers. */
#pragma once

#ifndef __CUDACC_RTC__
#include <stddef.h>
#include <stdint.h>
#elif __has_include(<cuda/std/cstdint>)
#include <cuda/std/cstddef>
#include <cuda/std/cstdint>
#else
typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long long int64_t;
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef unsigned uint32_t;
typedef unsigned long long uint64_t;
#endif
