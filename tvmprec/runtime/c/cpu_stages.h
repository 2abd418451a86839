/* The table of kernels that the compiler writes for a CPU. */
#pragma once

#include "pool.h"

typedef struct {
  rt_kernel *kernel;
  uint32_t tasks;
  int calls_back; /* The host may take long, so the other threads may sleep meanwhile. */
} rt_stage;

/* What the pool hands to a stage as its parameters. */
typedef struct {
  const void *block;
  const int64_t *sizes;
} rt_context;

/* For kernels, since TIR cannot call through a pointer. The function gives 1 if it succeeds. */
int32_t rt_call_back(uint64_t function, uint64_t source, uint64_t result, int64_t count,
                     uint64_t sizes);

extern const rt_stage rt_stages[];
extern const int rt_stages_length;
extern const size_t rt_own_bytes;
