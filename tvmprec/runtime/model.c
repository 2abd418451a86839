/* The library's interface: checks the caller's tensors and runs the program. */
#define _GNU_SOURCE
#include <inttypes.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "cpu.h"
#include "interface.h"
#include "pool.h"
#include "program.h"

enum { MESSAGE_BYTES = 1024, SHAPE_BYTES = 192, MOST_THREADS = 1024, PEAK_ROUNDS = 20 };
enum { PAGE = 4096, HUGE_PAGE = 2 << 20 };

struct tvmprec_model {
  rt_pool *pool;
  void *mapping;
  size_t mapped_bytes;
  char *arena;
  void **arguments;
  double *layer_seconds;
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

__attribute__((format(printf, 1, 2))) static int fail(const char *format, ...) {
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

static int check_cpu(void) {
  char missing[MESSAGE_BYTES / 2] = "";
  for (int i = 0; i < rt_features_length; i++)
    if (!rt_cpu_has(rt_features[i])) strcat(strcat(missing, *missing ? ", " : ""), rt_features[i]);
  return *missing &&
         fail("This CPU lacks %s. Compile the model for a target that it supports.", missing);
}

static size_t whole_pages(size_t bytes) { return (bytes + PAGE - 1) / PAGE * PAGE; }

/* One mapping holds the arena, and then each thread's own memory. */
static int allocate(tvmprec_model *model, int threads) {
  size_t bytes = whole_pages(rt_arena_bytes) + threads * whole_pages(rt_own_bytes);
  model->arguments = calloc(rt_arguments_length + 1, sizeof(void *));
  model->layer_seconds = calloc(rt_layers_length + 1, sizeof(double));
  model->mapped_bytes = bytes + 2 * HUGE_PAGE;
  void *mapping =
      mmap(NULL, model->mapped_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  model->mapping = mapping == MAP_FAILED ? NULL : mapping;
  if (!model->arguments || !model->layer_seconds || !model->mapping)
    return fail("Out of memory: a handle needs %zu bytes.", bytes);
  /* Huge pages spare the TLB, and spread the arena evenly over the cache's sets. */
  model->arena = (char *)mapping + -(uintptr_t)mapping % HUGE_PAGE;
  madvise(model->arena, (bytes + HUGE_PAGE * 3 / 4) / HUGE_PAGE * HUGE_PAGE, MADV_HUGEPAGE);
  for (int i = 0; i < rt_arguments_length; i++)
    model->arguments[i] =
        (rt_arguments[i].is_weight ? (char *)rt_weights : model->arena) + rt_arguments[i].offset;
  return 0;
}

static int set_up(tvmprec_model *model, int threads) {
  if (threads < 0 || threads > MOST_THREADS)
    return fail("Cannot use %d threads. Ask for 1 to %d, or 0 for all cores.", threads,
                MOST_THREADS);
  int cores = rt_usable_cores(); /* More threads than that would only take turns. */
  if (!threads || threads > cores) threads = cores;
  if (allocate(model, threads)) return 1;
  char *own = model->arena + whole_pages(rt_arena_bytes);
  model->pool = rt_pool_start(threads, own, whole_pages(rt_own_bytes));
  return !model->pool && fail("Cannot start the threads. Ask for fewer.");
}

tvmprec_model *tvmprec_create(int threads) {
  if (check_cpu()) return NULL;
  tvmprec_model *model = calloc(1, sizeof *model);
  if (!model ? fail("Out of memory.") : set_up(model, threads)) {
    tvmprec_destroy(model);
    return NULL;
  }
  return model;
}

void tvmprec_destroy(tvmprec_model *model) {
  if (!model) return;
  if (model->pool) rt_pool_stop(model->pool);
  if (model->mapping) munmap(model->mapping, model->mapped_bytes);
  free(model->arguments);
  free(model->layer_seconds);
  free(model);
}

static const char *shape_text(const int64_t *shape, int rank, char text[SHAPE_BYTES]) {
  if (rank <= 0 || !shape) return rank ? "unknown" : "scalar";
  for (int i = 0, used = 0; i < rank && used < SHAPE_BYTES; i++)
    used += snprintf(text + used, SHAPE_BYTES - used, "%s%" PRId64, i ? "x" : "", shape[i]);
  return text;
}

static int check_input(const tvmprec_tensor *given, const rt_port *port) {
  char got[SHAPE_BYTES], wanted[SHAPE_BYTES];
  if (given->dtype != port->dtype)
    return fail("Input '%.400s' has ONNX data type %d. Pass type %d.", port->name, given->dtype,
                port->dtype);
  if (given->rank != port->rank ||
      (port->rank &&
       (!given->shape || memcmp(given->shape, port->shape, port->rank * sizeof(int64_t)))))
    return fail("Input '%.400s' has the shape %s. Pass %s, or compile for that shape.", port->name,
                shape_text(given->shape, given->rank, got),
                shape_text(port->shape, port->rank, wanted));
  return !given->data && fail("Input '%.400s' has no data.", port->name);
}

static int is_skipped(const tvmprec_model *model, const rt_call *call) {
  const rt_guard *guards = rt_guards + call->first_guard;
  for (int i = 0; i < call->guards; i++)
    if ((model->arena[guards[i].offset] & 1) != guards[i].value) return 1;
  return 0;
}

static int run_calls(tvmprec_model *model) {
  memset(model->layer_seconds, 0, rt_layers_length * sizeof(double));
  double before = rt_seconds();
  for (const rt_call *call = rt_calls; call < rt_calls + rt_calls_length; call++) {
    if (is_skipped(model, call)) continue;
    void *const *arguments = model->arguments + call->first_argument;
    if (rt_pool_execute(model->pool, call->kernel, arguments, call->tasks))
      return fail("Node '%.400s' met an index that is out of range. Check the inputs.",
                  rt_layers[call->layer]);
    double after = rt_seconds();
    if (call->layer >= 0) model->layer_seconds[call->layer] += after - before;
    before = after;
  }
  return 0;
}

static const char *describe(const rt_port *ports, int count, int index, tvmprec_tensor *tensor) {
  if (index < 0 || index >= count) return NULL;
  const rt_port *port = &ports[index];
  if (tensor) *tensor = (tvmprec_tensor){NULL, port->shape, port->rank, port->dtype};
  return port->name;
}

int tvmprec_run(tvmprec_model *model, const tvmprec_tensor *inputs, int input_count,
                tvmprec_tensor *outputs, int output_count) {
  if (input_count != rt_inputs_length || output_count != rt_outputs_length)
    return fail("The model has %d inputs and %d outputs, but was given %d and %d.",
                rt_inputs_length, rt_outputs_length, input_count, output_count);
  if (!model || !outputs || (input_count && !inputs))
    return fail("The model, the inputs or the outputs are NULL.");
  for (int i = 0; i < input_count; i++)
    if (check_input(&inputs[i], &rt_inputs[i])) return 1;

  rt_pool_set_busy(model->pool, 1);
  for (int i = 0; i < input_count; i++)
    memcpy(model->arena + rt_inputs[i].offset, inputs[i].data, rt_inputs[i].bytes);
  int failed = run_calls(model);
  rt_pool_set_busy(model->pool, 0);
  for (int i = 0; i < output_count && !failed; i++) {
    describe(rt_outputs, rt_outputs_length, i, &outputs[i]);
    outputs[i].data = model->arena + rt_outputs[i].offset;
  }
  return failed;
}

const char *tvmprec_info(void) { return rt_info; }
int tvmprec_input_count(void) { return rt_inputs_length; }
int tvmprec_output_count(void) { return rt_outputs_length; }
int tvmprec_layer_count(void) { return rt_layers_length; }

const char *tvmprec_input(int index, tvmprec_tensor *tensor) {
  return describe(rt_inputs, rt_inputs_length, index, tensor);
}

const char *tvmprec_output(int index, tvmprec_tensor *tensor) {
  return describe(rt_outputs, rt_outputs_length, index, tensor);
}

const char *tvmprec_layer_name(int index) {
  return index >= 0 && index < rt_layers_length ? rt_layers[index] : NULL;
}

double tvmprec_layer_seconds(const tvmprec_model *model, int index) {
  return model && index >= 0 && index < rt_layers_length ? model->layer_seconds[index] : -1;
}

double tvmprec_layer_peak(tvmprec_model *model, int index) {
  if (!model || index < 0 || index >= rt_layers_length) return -1;
  const rt_peak *peak = &rt_peaks[index];
  double best = 0;
  for (int round = 0; peak->kernel && round < PEAK_ROUNDS; round++) {
    double start = rt_seconds();
    rt_pool_execute(model->pool, peak->kernel, NULL, peak->tasks);
    double rate = peak->operations / (rt_seconds() - start);
    if (rate > best) best = rate;
  }
  return best;
}
