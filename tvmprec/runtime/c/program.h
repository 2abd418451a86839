/* The tables that the compiler writes for one model. */
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef const char *rt_name;

typedef struct {
  rt_name name;
  const int64_t *shape;
  int32_t rank, dtype;
  size_t offset, bytes; /* in the arena */
  int32_t real_shape;   /* offset to the port that holds its actual shape; 0 if that is static */
} rt_port;

typedef struct {
  int32_t stage; /* in the engine's table */
  int32_t first_argument, first_parameter, first_guard, guards;
  int32_t layer; /* negative for a copy that belongs to none */
} rt_call;

/* What runs for one set of shapes. Its ports are the inputs, the outputs, then any real
   shapes, which are read like outputs. */
typedef struct {
  int32_t first_port, first_call, calls;
} rt_routine;

typedef struct {
  size_t offset;
  int is_weight; /* else it is in the arena */
} rt_argument;

/* A slot of a call's parameter block: a number in which the calls of one kernel differ. */
typedef union {
  float real;      /* a scale, a shift or a bound */
  int64_t integer; /* a zero point or an extent */
} rt_parameter;

/* A call is skipped unless the bool at this place in the arena has this value. */
typedef struct {
  size_t offset;
  int value;
} rt_guard;

/* For each layer: a stage that only repeats the layer's instruction, unless there are no operations. */
typedef struct {
  int32_t stage;
  double operations;
} rt_peak;

extern const rt_routine rt_routines[];
extern const rt_port rt_ports[];
extern const rt_call rt_calls[];
extern const rt_argument rt_arguments[];
extern const rt_parameter rt_parameters[];
extern const rt_guard rt_guards[];
extern const rt_peak rt_peaks[];
extern const rt_name rt_features[], rt_layers[];
extern const int rt_routines_length, rt_calls_length, rt_arguments_length, rt_features_length,
    rt_layers_length, rt_input_count, rt_output_count;
extern const size_t rt_arena_bytes, rt_weight_bytes;
extern const char rt_weights[], rt_info[];
