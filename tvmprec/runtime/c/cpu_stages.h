/* The table of kernels that the compiler writes for a CPU. */
#pragma once

#include "pool.h"

typedef struct {
  rt_kernel *kernel;
  uint32_t tasks;
} rt_stage;

extern const rt_stage rt_stages[];
extern const int rt_stages_length;
extern const size_t rt_own_bytes;
