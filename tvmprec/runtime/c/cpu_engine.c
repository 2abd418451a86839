/* Runs a program on the CPU, in one arena and on one pool of threads. */
#define _GNU_SOURCE
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "cpu.h"
#include "cpu_stages.h"
#include "engine.h"

enum { NAMES_BYTES = 512, PEAK_ROUNDS = 20, PAGE = 4096, HUGE_PAGE = 2 << 20 };

struct rt_engine {
  rt_pool *pool;
  int threads;
  void *mapping;
  size_t mapped_bytes;
  char *arena;
  void **arguments;
  double *peaks; /* by stage; 0 until it is measured */
};

int32_t rt_call_back(uint64_t function, uint64_t source, uint64_t result, int64_t count) {
  typedef int32_t callback(const void *, void *, int64_t);
  return ((callback *)function)((const void *)source, (void *)result, count);
}

static int check_cpu(void) {
  char missing[NAMES_BYTES] = "";
  for (int i = 0; i < rt_features_length; i++)
    if (!rt_cpu_has(rt_features[i])) strcat(strcat(missing, *missing ? ", " : ""), rt_features[i]);
  return *missing &&
         rt_fail("This CPU lacks %s. Compile the model for a target that it supports.", missing);
}

static size_t whole_pages(size_t bytes) { return (bytes + PAGE - 1) / PAGE * PAGE; }

/* One mapping holds the arena, and then each thread's own memory. */
static int allocate(rt_engine *engine, int threads) {
  size_t bytes = whole_pages(rt_arena_bytes) + threads * whole_pages(rt_own_bytes);
  engine->arguments = calloc(rt_arguments_length + 1, sizeof(void *));
  engine->peaks = calloc(rt_stages_length + 1, sizeof(double));
  engine->mapped_bytes = bytes + 2 * HUGE_PAGE;
  void *mapping =
      mmap(NULL, engine->mapped_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  engine->mapping = mapping == MAP_FAILED ? NULL : mapping;
  if (!engine->arguments || !engine->peaks || !engine->mapping)
    return rt_fail("Out of memory: a handle needs %zu bytes.", bytes);
  /* Huge pages spare the TLB, and spread the arena evenly over the cache's sets. */
  engine->arena = (char *)mapping + -(uintptr_t)mapping % HUGE_PAGE;
  madvise(engine->arena, (bytes + HUGE_PAGE * 3 / 4) / HUGE_PAGE * HUGE_PAGE, MADV_HUGEPAGE);
  for (int i = 0; i < rt_arguments_length; i++)
    engine->arguments[i] =
        (rt_arguments[i].is_weight ? (char *)rt_weights : engine->arena) + rt_arguments[i].offset;
  return 0;
}

static int set_up(rt_engine *engine, int threads) {
  int cores = threads == 1 ? 1 : rt_usable_cores(); /* More threads would only take turns. */
  if (!threads || threads > cores) threads = cores;
  engine->threads = threads;
  if (allocate(engine, threads)) return 1;
  char *own = engine->arena + whole_pages(rt_arena_bytes);
  engine->pool = rt_pool_start(threads, own, whole_pages(rt_own_bytes));
  return !engine->pool && rt_fail("Cannot start the threads. Ask for fewer.");
}

rt_engine *rt_engine_start(int threads) {
  if (check_cpu()) return NULL;
  rt_engine *engine = calloc(1, sizeof *engine);
  if (!engine) rt_fail("Out of memory.");
  if (!engine || !set_up(engine, threads)) return engine;
  rt_engine_stop(engine);
  return NULL;
}

void rt_engine_stop(rt_engine *engine) {
  if (engine->pool) rt_pool_stop(engine->pool);
  if (engine->mapping) munmap(engine->mapping, engine->mapped_bytes);
  free(engine->arguments);
  free(engine->peaks);
  free(engine);
}

static int is_skipped(const rt_engine *engine, const rt_call *call) {
  const rt_guard *guards = rt_guards + call->first_guard;
  for (int i = 0; i < call->guards; i++)
    if ((engine->arena[guards[i].offset] & 1) != guards[i].value) return 1;
  return 0;
}

static int run_calls(rt_engine *engine, const rt_routine *routine, double *layer_seconds) {
  const rt_call *first = rt_calls + routine->first_call;
  double before = rt_seconds();
  for (const rt_call *call = first; call < first + routine->calls; call++) {
    if (is_skipped(engine, call)) continue;
    const rt_stage *stage = &rt_stages[call->stage];
    void *const *arguments = engine->arguments + call->first_argument;
    const rt_parameter *parameters = rt_parameters + call->first_parameter;
    if (stage->calls_back) rt_pool_set_busy(engine->pool, 0);
    if (rt_pool_execute(engine->pool, stage->kernel, arguments, parameters, stage->tasks))
      return rt_fail("Node '%.400s' met an index that is out of range, an integer divisor of 0, "
                     "or a branch that does not fit these shapes. "
                     "Check the inputs.",
                     call->layer < 0 ? "" : rt_layers[call->layer]);
    if (stage->calls_back) rt_pool_set_busy(engine->pool, 1);
    double after = rt_seconds();
    if (call->layer >= 0) layer_seconds[call->layer] += after - before;
    before = after;
  }
  return 0;
}

int rt_engine_run(rt_engine *engine, const rt_routine *routine, const tvmprec_tensor *inputs,
                  double *layer_seconds) {
  const rt_port *ports = rt_ports + routine->first_port;
  rt_pool_set_busy(engine->pool, 1);
  for (int i = 0; i < rt_input_count; i++)
    if (ports[i].bytes) memcpy(engine->arena + ports[i].offset, inputs[i].data, ports[i].bytes);
  int failed = run_calls(engine, routine, layer_seconds);
  rt_pool_set_busy(engine->pool, 0);
  return failed;
}

void rt_engine_time_layers(rt_engine *engine, double *layer_seconds) {
  (void)engine, (void)layer_seconds; /* The run has timed them. */
}

void *rt_engine_output(rt_engine *engine, const rt_port *port) {
  return engine->arena + port->offset;
}

int rt_engine_threads(rt_engine *engine) { return engine->threads; }

const char *rt_engine_device(rt_engine *engine) {
  (void)engine;
  return "";
}

double rt_engine_peak(rt_engine *engine, const rt_peak *peak) {
  const rt_stage *stage = &rt_stages[peak->stage];
  double *best = &engine->peaks[peak->stage];
  for (int rounds = *best ? 0 : PEAK_ROUNDS; rounds; rounds--) {
    double start = rt_seconds();
    rt_pool_execute(engine->pool, stage->kernel, NULL, NULL, stage->tasks);
    double rate = peak->operations / (rt_seconds() - start);
    if (rate > *best) *best = rate;
  }
  return *best;
}
