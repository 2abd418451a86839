/* Checks a caller's tensors against the ports. A check that fails has called `rt_fail`. */
#pragma once

#include "engine.h"

size_t rt_tensor_bytes(const tvmprec_tensor *tensor);
const rt_port *rt_ports_of(int variant);
int rt_fits(const tvmprec_tensor *given, const rt_port *port);
int rt_overlap(const tvmprec_tensor *a, const tvmprec_tensor *b);

int rt_check_input(const tvmprec_tensor *given, const rt_port *port);

/* That `wanted`, if it has data, can hold the result. */
int rt_check_room(const tvmprec_tensor *result, const tvmprec_tensor *wanted, rt_name name);

/* For the inputs of a run, the state's too. Negative if none fits. */
int rt_find_variant(const tvmprec_tensor *inputs);

/* Its data if kernels may work there, since they would read only its last page past it. Or NULL. */
void *rt_as_place(const tvmprec_tensor *tensor, size_t bytes);
