/* The library's interface: checks the caller's tensors and runs the program. */
#define _GNU_SOURCE
#include <inttypes.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "engine.h"

enum { MESSAGE_BYTES = 4096, SHAPE_BYTES = 192, MOST_THREADS = 1024 };

struct tvmprec_model {
  rt_engine *engine;
  int64_t *output_shapes; /* after the seconds */
  double layer_seconds[];
};

/* A key rather than thread-local storage, which would make the library need the dynamic linker. */
static pthread_key_t message_key;
static int has_message_key;

__attribute__((constructor)) static void make_message_key(void) {
  has_message_key = !pthread_key_create(&message_key, free);
}

__attribute__((destructor)) static void delete_message_key(void) {
  if (!has_message_key) return;
  has_message_key = 0;
  free(pthread_getspecific(message_key));
  pthread_key_delete(message_key);
}

int rt_fail(const char *format, ...) {
  if (!has_message_key) return 1;
  char *message = pthread_getspecific(message_key);
  if (!message && (message = malloc(MESSAGE_BYTES))) pthread_setspecific(message_key, message);
  va_list values;
  va_start(values, format);
  if (message) vsnprintf(message, MESSAGE_BYTES, format, values);
  va_end(values);
  return 1;
}

const char *tvmprec_last_error(void) {
  const char *message = has_message_key ? pthread_getspecific(message_key) : NULL;
  return message ? message : "";
}

tvmprec_model *tvmprec_create(int threads) {
  if (threads < 0 || threads > MOST_THREADS) {
    rt_fail("Cannot use %d threads. Ask for 1 to %d, or 0 for all cores.", threads, MOST_THREADS);
    return NULL;
  }
  size_t bytes = rt_layers_length * sizeof(double) + rt_output_axes * sizeof(int64_t);
  tvmprec_model *model = calloc(1, sizeof *model + bytes);
  if (!model) rt_fail("Out of memory.");
  if (model) model->output_shapes = (int64_t *)(model->layer_seconds + rt_layers_length);
  if (model && (model->engine = rt_engine_start(threads))) return model;
  free(model);
  return NULL;
}

void tvmprec_destroy(tvmprec_model *model) {
  if (model) rt_engine_stop(model->engine);
  free(model);
}

/* `smallest` is NULL unless there are ranges. */
static const char *shape_text(const int64_t *smallest, const int64_t *shape, int rank,
                              char text[SHAPE_BYTES]) {
  if (rank <= 0 || !shape) return rank ? "unknown" : "scalar";
  for (int i = 0, used = 0; i < rank && used < SHAPE_BYTES; i++) {
    int64_t low = smallest ? smallest[i] : shape[i];
    used += snprintf(text + used, SHAPE_BYTES - used,
                     low == shape[i] ? "%s%" PRId64 : "%s%" PRId64 "..%" PRId64, i ? "x" : "", low,
                     shape[i]);
  }
  return text;
}

static const rt_port *ports_of(int variant) { return rt_ports + rt_routines[variant].first_port; }

static int fits(const tvmprec_tensor *given, const rt_port *port) {
  if (given->rank != port->rank || (port->rank && !given->shape)) return 0;
  const int64_t *smallest = port->smallest ? port->smallest : port->shape;
  for (int i = 0; i < port->rank; i++)
    if (given->shape[i] < smallest[i] || given->shape[i] > port->shape[i]) return 0;
  return 1;
}

static int is_empty(const tvmprec_tensor *given) {
  for (int i = 0; given->shape && i < given->rank; i++)
    if (!given->shape[i]) return 1;
  return 0;
}

static int check_input(const tvmprec_tensor *given, const rt_port *port) {
  char got[SHAPE_BYTES], wanted[SHAPE_BYTES];
  if (given->dtype != port->dtype)
    return rt_fail("Input '%.400s' has ONNX data type %d. Pass type %d.", port->name, given->dtype,
                   port->dtype);
  if (rt_routines_length == 1 && !fits(given, port))
    return rt_fail("Input '%.400s' has the shape %s. Pass %s, or compile for that shape.",
                   port->name, shape_text(NULL, given->shape, given->rank, got),
                   shape_text(port->smallest, port->shape, port->rank, wanted));
  return !given->data && !is_empty(given) && rt_fail("Input '%.400s' has no data.", port->name);
}

/* Adds the shapes of `given`, or else of `ports`, to a message that may be cut short. */
static void list_shapes(char *message, const tvmprec_tensor *given, const rt_port *ports) {
  for (int i = 0; i < rt_input_count; i++) {
    char text[SHAPE_BYTES];
    size_t used = strlen(message);
    snprintf(message + used, MESSAGE_BYTES - used, "%s'%.100s' %s", i ? ", " : used ? "; " : "",
             ports[i].name,
             given ? shape_text(NULL, given[i].shape, given[i].rank, text)
                   : shape_text(ports[i].smallest, ports[i].shape, ports[i].rank, text));
  }
}

/* A variant of fixed shapes is faster than one with ranges. Otherwise the first is taken. */
static int find_variant(const tvmprec_tensor *inputs) {
  int found = -1;
  for (int variant = 0; variant < rt_routines_length; variant++) {
    const rt_port *ports = ports_of(variant);
    int i = 0, has_ranges = 0;
    while (i < rt_input_count && fits(&inputs[i], &ports[i])) has_ranges |= !!ports[i++].smallest;
    if (i == rt_input_count && !has_ranges) return variant;
    if (i == rt_input_count && found < 0) found = variant;
  }
  if (found >= 0) return found;
  char got[MESSAGE_BYTES] = "", choices[MESSAGE_BYTES] = "";
  list_shapes(got, inputs, rt_ports);
  for (int variant = 0; variant < rt_routines_length; variant++)
    list_shapes(choices, NULL, ports_of(variant));
  rt_fail("The library was not compiled for %.1000s. Compile it so, or pass one of: %.3000s.", got,
          choices);
  return -1;
}

static const char *describe(int variant, int is_output, int index, tvmprec_tensor *tensor) {
  if (variant < 0 || variant >= rt_routines_length) return NULL;
  if (index < 0 || index >= (is_output ? rt_output_count : rt_input_count)) return NULL;
  const rt_port *port = ports_of(variant) + is_output * rt_input_count + index;
  if (tensor) *tensor = (tvmprec_tensor){NULL, port->shape, port->rank, port->dtype};
  return port->name;
}

int tvmprec_run(tvmprec_model *model, const tvmprec_tensor *inputs, int input_count,
                tvmprec_tensor *outputs, int output_count) {
  if (input_count != rt_input_count || output_count != rt_output_count)
    return rt_fail("The model has %d inputs and %d outputs, but was given %d and %d.",
                   rt_input_count, rt_output_count, input_count, output_count);
  if (!model || !outputs || (input_count && !inputs))
    return rt_fail("The model, the inputs or the outputs are NULL.");
  for (int i = 0; i < input_count; i++)
    if (check_input(&inputs[i], &rt_ports[i])) return 1;
  int variant = find_variant(inputs);
  if (variant < 0) return 1;
  memset(model->layer_seconds, 0, rt_layers_length * sizeof(double));
  if (rt_engine_run(model->engine, &rt_routines[variant], inputs, model->layer_seconds)) return 1;
  int64_t *room = model->output_shapes;
  for (int i = 0; i < output_count; i++) {
    describe(variant, 1, i, &outputs[i]);
    const rt_port *port = ports_of(variant) + input_count + i;
    outputs[i].data = rt_engine_output(model->engine, port);
    outputs[i].shape = rt_engine_shape(model->engine, port, room);
    room += port->rank;
  }
  return 0;
}

int tvmprec_seed(tvmprec_model *model, uint64_t seed) {
  if (!model) return rt_fail("The model is NULL.");
  rt_engine_seed(model->engine, seed);
  return 0;
}

int tvmprec_input_range(int index, int axis, int64_t *low, int64_t *high) {
  if (index < 0 || index >= rt_input_count || axis < 0 || axis >= rt_ports[index].rank)
    return rt_fail("The model has no input %d with an axis %d.", index, axis);
  const rt_port *port = &rt_ports[index];
  if (low) *low = (port->smallest ? port->smallest : port->shape)[axis];
  if (high) *high = port->shape[axis];
  return 0;
}

const char *tvmprec_info(void) { return rt_info; }
int tvmprec_input_count(void) { return rt_input_count; }
int tvmprec_output_count(void) { return rt_output_count; }
int tvmprec_layer_count(void) { return rt_layers_length; }
int tvmprec_variant_count(void) { return rt_routines_length; }

const char *tvmprec_input(int index, tvmprec_tensor *tensor) { return describe(0, 0, index, tensor); }
const char *tvmprec_output(int index, tvmprec_tensor *tensor) { return describe(0, 1, index, tensor); }

const char *tvmprec_variant_input(int variant, int index, tvmprec_tensor *tensor) {
  return describe(variant, 0, index, tensor);
}

const char *tvmprec_variant_output(int variant, int index, tvmprec_tensor *tensor) {
  return describe(variant, 1, index, tensor);
}

const char *tvmprec_layer_name(int index) {
  return index >= 0 && index < rt_layers_length ? rt_layers[index] : NULL;
}

double tvmprec_layer_seconds(const tvmprec_model *model, int index) {
  if (!model || index < 0 || index >= rt_layers_length) return -1;
  rt_engine_time_layers(model->engine, (double *)model->layer_seconds);
  return model->layer_seconds[index];
}

double tvmprec_layer_peak(tvmprec_model *model, int index) {
  if (!model || index < 0 || index >= rt_layers_length) return -1;
  return rt_peaks[index].operations ? rt_engine_peak(model->engine, &rt_peaks[index]) : 0;
}
