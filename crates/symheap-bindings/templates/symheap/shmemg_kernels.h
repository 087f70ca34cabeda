/* The draft specification's calls from kernels. A name with _tg is made by a block, and with _htg by a warp. */
#pragma once
#ifndef __CUDACC_RTC__
#pragma GCC system_header
#endif

extern "C++" {
#include "device.h"

/* GENERATED */
}
