/* The tables of kernels that the compiler writes for a GPU. */
#pragma once

#include <stdint.h>

typedef struct {
  const char *name;
  uint32_t blocks, threads, shared_bytes, buffers, slots;
} rt_stage;

typedef int32_t rt_count;

extern const rt_stage rt_stages[];
extern const rt_count rt_results[]; /* for each routine, how many ports follow its inputs */
extern const int rt_stages_length, rt_guards_length, rt_capability, rt_tickets;
extern const int rt_host_capabilities[]; /* of the targets for this kind of host, then 0 */
extern const char rt_cubin[];
