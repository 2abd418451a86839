/* The tables that the compiler writes for one model. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* Runs tasks [begin, end). `own` is the thread's memory; its first word is set to 1 if an index is
   out of range. */
typedef void rt_kernel(void *const *arguments, int32_t *own, int64_t begin, int64_t end);

typedef const char *rt_name;

typedef struct {
  rt_name name;
  const int64_t *shape;
  int32_t rank, dtype;
  size_t offset, bytes; /* in the arena */
} rt_port;

typedef struct {
  rt_kernel *kernel;
  uint32_t tasks;
  int32_t first_argument, first_guard, guards;
  int32_t layer; /* negative for a copy that belongs to none */
} rt_call;

typedef struct {
  size_t offset;
  int is_weight; /* else it is in the arena */
} rt_argument;

/* A call is skipped unless the bool at this place in the arena has this value. */
typedef struct {
  size_t offset;
  int value;
} rt_guard;

/* For each layer: a kernel that only repeats the layer's instruction, or NULL. */
typedef struct {
  rt_kernel *kernel;
  uint32_t tasks;
  double operations;
} rt_peak;

extern const rt_guard rt_guards[];
extern const rt_peak rt_peaks[];
extern const rt_port rt_inputs[], rt_outputs[];
extern const rt_call rt_calls[];
extern const rt_argument rt_arguments[];
extern const rt_name rt_features[], rt_layers[];
extern const int rt_inputs_length, rt_outputs_length, rt_calls_length, rt_arguments_length,
    rt_features_length, rt_layers_length;
extern const size_t rt_arena_bytes, rt_own_bytes;
extern const char rt_weights[], rt_info[];
