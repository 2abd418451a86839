/* The library's interface: checks the caller's tensors and runs the program. */
#define _GNU_SOURCE
#include <inttypes.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "engine.h"
#include "kept.h"

enum { MESSAGE_BYTES = 4096, SHAPE_BYTES = 192, MOST_THREADS = 1024 };
/* Copying a smaller tensor costs less than moving the arguments that point to it. */
enum { FEWEST_MOVED_BYTES = 1 << 15, PAGE = 4096, WIDEST_ELEMENT = 8 };

struct tvmprec_model {
  rt_engine *engine;
  rt_kept *kept;           /* for each input */
  tvmprec_tensor *tensors; /* of a run: for each input and output, the state's too */
  void **places;           /* likewise: see `rt_engine_run` */
  /* Runs use its halves in turn, since a caller may hand the latest shapes back as its buffers'. */
  int64_t *output_shapes;
  int half;
  double *layer_seconds;
};

int tvmprec_input_count(void) { return rt_input_count - rt_states_length; }
int tvmprec_output_count(void) { return rt_output_count - rt_states_length; }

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
  tvmprec_model *model = calloc(1, sizeof *model);
  int ports = rt_input_count + rt_output_count;
  int has_memory = model && (model->kept = calloc(ports, sizeof(rt_kept))) &&
                   (model->tensors = calloc(ports, sizeof(tvmprec_tensor))) &&
                   (model->places = calloc(ports, sizeof(void *))) &&
                   (model->output_shapes = calloc(2 * rt_output_axes + 1, sizeof(int64_t))) &&
                   (model->layer_seconds = calloc(rt_layers_length + 1, sizeof(double)));
  if (!has_memory) rt_fail("Out of memory.");
  if (has_memory && !rt_state_start(model->kept) && (model->engine = rt_engine_start(threads)))
    return model;
  tvmprec_destroy(model);
  return NULL;
}

void tvmprec_destroy(tvmprec_model *model) {
  if (!model) return;
  if (model->engine) rt_engine_stop(model->engine);
  for (int i = 0; model->kept && i < rt_input_count; i++) rt_keep(&model->kept[i], NULL);
  free(model->kept);
  free(model->tensors);
  free(model->places);
  free(model->output_shapes);
  free(model->layer_seconds);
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
  for (int i = rt_states_length; i < rt_input_count; i++) {
    char text[SHAPE_BYTES];
    size_t used = strlen(message);
    snprintf(message + used, MESSAGE_BYTES - used, "%s'%.100s' %s",
             i > rt_states_length ? ", " : used ? "; " : "", ports[i].name,
             given ? shape_text(NULL, given[i].shape, given[i].rank, text)
                   : shape_text(ports[i].smallest, ports[i].shape, ports[i].rank, text));
  }
}

/* A variant of fixed shapes is faster than one with ranges. Otherwise the first is taken. */
static int find_variant(const tvmprec_tensor *inputs) {
  int found = -1;
  for (int variant = 0; variant < rt_routines_length; variant++) {
    const rt_port *ports = ports_of(variant);
    int i = rt_states_length, has_ranges = 0;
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
  if (index < 0 || index >= (is_output ? tvmprec_output_count() : tvmprec_input_count())) return NULL;
  const rt_port *port = ports_of(variant) + (is_output ? rt_input_count : rt_states_length) + index;
  if (tensor) *tensor = (tvmprec_tensor){NULL, port->shape, port->rank, port->dtype};
  return port->name;
}

static int overlap(const tvmprec_tensor *a, const tvmprec_tensor *b) {
  uintptr_t x = (uintptr_t)a->data, y = (uintptr_t)b->data;
  return x && y && x < y + rt_tensor_bytes(b) && y < x + rt_tensor_bytes(a);
}

/* The caller's memory, if kernels can work in it: what they read past its end is in its last page. */
static void *as_place(const tvmprec_tensor *tensor, size_t bytes) {
  uintptr_t start = (uintptr_t)tensor->data;
  int is_safe = start % WIDEST_ELEMENT == 0 && (start + bytes - 1) % PAGE + RT_OVERREAD_BYTES < PAGE;
  return is_safe && bytes >= FEWEST_MOVED_BYTES ? tensor->data : NULL;
}

static int take_inputs(tvmprec_model *model, const tvmprec_tensor *inputs) {
  for (int i = 0; i < rt_input_count; i++) {
    const tvmprec_tensor *kept = &model->kept[i].tensor;
    const tvmprec_tensor *given = i < rt_states_length ? kept : &inputs[i - rt_states_length];
    if (!given->data && kept->data) given = kept;
    if (given != kept && check_input(given, &rt_ports[i])) return 1;
    model->tensors[i] = *given;
    model->places[i] = given == kept ? kept->data : NULL;
  }
  return 0;
}

static int choose_places(tvmprec_model *model, const rt_port *ports,
                         const tvmprec_tensor *wanted) {
  for (int i = 0; i < rt_input_count; i++)
    if (!model->places[i])
      model->places[i] = as_place(&model->tensors[i], rt_tensor_bytes(&model->tensors[i]));
  for (int i = 0; i < tvmprec_output_count(); i++) {
    const rt_port *port = &ports[rt_input_count + i];
    model->places[rt_input_count + i] = NULL;
    if (!wanted || !wanted[i].data) continue;
    int is_valid = wanted[i].dtype == port->dtype && wanted[i].rank == port->rank;
    int is_largest = 1;
    for (int axis = 0; is_valid && axis < port->rank; axis++) {
      is_valid = wanted[i].shape && wanted[i].shape[axis] >= 0;
      is_largest &= is_valid && wanted[i].shape[axis] >= port->shape[axis];
    }
    if (!is_valid)
      return rt_fail("The buffer for '%.400s' needs ONNX data type %d and a shape of %d axes.",
                     port->name, port->dtype, port->rank);
    for (int other = 0; other < i; other++)
      if (overlap(&wanted[other], &wanted[i]))
        return rt_fail("The buffer for '%.400s' overlaps another output's.", port->name);
    for (int input = 0; input < rt_input_count; input++)
      if (overlap(&model->tensors[input], &wanted[i])) model->places[input] = NULL;
    if (is_largest && !port->extents && !port->real_shape)
      model->places[rt_input_count + i] = as_place(&wanted[i], port->bytes);
  }
  return 0;
}

static int check_room(const tvmprec_tensor *result, const tvmprec_tensor *wanted, rt_name name) {
  char got[SHAPE_BYTES], needed[SHAPE_BYTES];
  for (int axis = 0; wanted->data && axis < result->rank; axis++)
    if (wanted->shape[axis] < result->shape[axis])
      return rt_fail("The buffer for '%.400s' has the shape %s. Give one of %s.", name,
                     shape_text(NULL, wanted->shape, wanted->rank, got),
                     shape_text(NULL, result->shape, result->rank, needed));
  return 0;
}

static int run(tvmprec_model *model, const tvmprec_tensor *inputs, int input_count,
               tvmprec_tensor *outputs, int output_count, int has_destinations) {
  if (input_count != tvmprec_input_count() || output_count != tvmprec_output_count())
    return rt_fail("The model has %d inputs and %d outputs, but was given %d and %d.",
                   tvmprec_input_count(), tvmprec_output_count(), input_count, output_count);
  if (!model || (output_count && !outputs) || (input_count && !inputs))
    return rt_fail("The model, the inputs or the outputs are NULL.");
  int variant = take_inputs(model, inputs) ? -1 : find_variant(model->tensors);
  if (variant < 0) return 1;
  const rt_port *ports = ports_of(variant) + rt_input_count;
  if (choose_places(model, ports_of(variant), has_destinations ? outputs : NULL)) return 1;
  memset(model->layer_seconds, 0, rt_layers_length * sizeof(double));
  if (rt_engine_run(model->engine, &rt_routines[variant], model->tensors, model->places,
                    model->layer_seconds))
    return 1;
  tvmprec_tensor *results = model->tensors + rt_input_count;
  int64_t *room = model->output_shapes + model->half * rt_output_axes;
  for (int i = 0; i < rt_output_count; room += ports[i++].rank) {
    results[i] = (tvmprec_tensor){rt_engine_output(model->engine, &ports[i]),
                                  rt_engine_shape(model->engine, &ports[i], room), ports[i].rank,
                                  ports[i].dtype};
    if (has_destinations && i < output_count && check_room(&results[i], &outputs[i], ports[i].name))
      return 1;
  }
  model->half ^= 1;
  rt_state_advance(model->kept, results + output_count);
  for (int i = 0; i < output_count; i++) {
    void *wanted = has_destinations ? outputs[i].data : NULL;
    outputs[i] = results[i];
    if (wanted && wanted != results[i].data)
      outputs[i].data = memmove(wanted, results[i].data, rt_tensor_bytes(&results[i]));
  }
  return 0;
}

int tvmprec_run(tvmprec_model *model, const tvmprec_tensor *inputs, int input_count,
                tvmprec_tensor *outputs, int output_count) {
  return run(model, inputs, input_count, outputs, output_count, 0);
}

int tvmprec_run_into(tvmprec_model *model, const tvmprec_tensor *inputs, int input_count,
                     tvmprec_tensor *outputs, int output_count) {
  return run(model, inputs, input_count, outputs, output_count, 1);
}

int tvmprec_bind(tvmprec_model *model, int index, const tvmprec_tensor *tensor) {
  if (!model) return rt_fail("The model is NULL.");
  if (index < 0 || index >= tvmprec_input_count())
    return rt_fail("The model has no input %d.", index);
  index += rt_states_length;
  if (tensor && check_input(tensor, &rt_ports[index])) return 1;
  int is_taken = !tensor;
  for (int variant = 0; variant < rt_routines_length && !is_taken; variant++)
    is_taken = fits(tensor, ports_of(variant) + index);
  if (!is_taken)
    return rt_fail("The library was not compiled for that shape of '%.400s'.", rt_ports[index].name);
  return rt_keep(&model->kept[index], tensor);
}

int tvmprec_reset(tvmprec_model *model) {
  if (!model) return rt_fail("The model is NULL.");
  rt_state_reset(model->kept);
  return 0;
}

int tvmprec_truncate(tvmprec_model *model, int64_t length) {
  return model ? rt_state_truncate(model->kept, length) : rt_fail("The model is NULL.");
}

int tvmprec_seed(tvmprec_model *model, uint64_t seed) {
  if (!model) return rt_fail("The model is NULL.");
  rt_engine_seed(model->engine, seed);
  return 0;
}

int tvmprec_input_range(int index, int axis, int64_t *low, int64_t *high) {
  const rt_port *inputs = rt_ports + rt_states_length;
  if (index < 0 || index >= tvmprec_input_count() || axis < 0 || axis >= inputs[index].rank)
    return rt_fail("The model has no input %d with an axis %d.", index, axis);
  const rt_port *port = &inputs[index];
  if (low) *low = (port->smallest ? port->smallest : port->shape)[axis];
  if (high) *high = port->shape[axis];
  return 0;
}

const char *tvmprec_info(void) { return rt_info; }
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
  rt_engine_time_layers(model->engine, model->layer_seconds);
  return model->layer_seconds[index];
}

double tvmprec_layer_peak(tvmprec_model *model, int index) {
  if (!model || index < 0 || index >= rt_layers_length) return -1;
  return rt_peaks[index].operations ? rt_engine_peak(model->engine, &rt_peaks[index]) : 0;
}
