/* Works a model hard in the way that argv[1] names, argv[2] times, and prints what the test judges.
   The model's inputs are float32 and then int64 indices below 5, and it has two float32 outputs. */
#include <dirent.h>
#include <malloc.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

/* mallinfo2 is newer than the glibc that libraries are built for. */
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

enum { COUNT = 2, CALLERS = 8, SAMPLES = 3, INDICES = 5, WARM_UP_CYCLES = 20 };

static tvmprec_tensor samples[SAMPLES][COUNT];
static void *expected[SAMPLES][COUNT];
static _Atomic int runs, differing;
static int repeats;

static size_t elements(const tvmprec_tensor *tensor) {
  size_t count = 1;
  for (int axis = 0; axis < tensor->rank; axis++) count *= tensor->shape[axis];
  return count;
}

static void require(int holds) {
  if (holds) return;
  fprintf(stderr, "failed: %s\n", tvmprec_last_error());
  exit(1);
}

/* Each input has exactly its size, so that the address sanitizer sees a read past it. */
static void prepare(void) {
  tvmprec_model *model = tvmprec_create(1);
  for (int s = 0; s < SAMPLES; s++) {
    tvmprec_tensor *inputs = samples[s], outputs[COUNT];
    for (int i = 0; i < COUNT; i++) tvmprec_input(i, &inputs[i]);
    float *image = inputs[0].data = malloc(elements(&inputs[0]) * sizeof *image);
    int64_t *ids = inputs[1].data = malloc(elements(&inputs[1]) * sizeof *ids);
    for (size_t at = 0; at < elements(&inputs[0]); at++) image[at] = rand() % 401 / 100.f - 2;
    for (size_t at = 0; at < elements(&inputs[1]); at++) ids[at] = rand() % INDICES;
    require(!tvmprec_run(model, inputs, COUNT, outputs, COUNT));
    for (int i = 0; i < COUNT; i++) {
      size_t bytes = elements(&outputs[i]) * sizeof(float);
      expected[s][i] = memcpy(malloc(bytes), outputs[i].data, bytes);
    }
  }
  tvmprec_destroy(model);
}

static void run_and_compare(tvmprec_model *model, int s) {
  tvmprec_tensor outputs[COUNT];
  require(!tvmprec_run(model, samples[s], COUNT, outputs, COUNT));
  for (int i = 0; i < COUNT; i++)
    differing += !!memcmp(outputs[i].data, expected[s][i], elements(&outputs[i]) * sizeof(float));
  runs++;
}

/* Neighbours run different samples, and every other handle has a pool. */
static void *call_repeatedly(void *number) {
  tvmprec_model *model = tvmprec_create(1 + (intptr_t)number % 2);
  for (int i = 0; i < repeats; i++) run_and_compare(model, ((intptr_t)number + i) % SAMPLES);
  tvmprec_destroy(model);
  return NULL;
}

static void call_from_many_threads(void) {
  pthread_t callers[CALLERS];
  for (intptr_t i = 0; i < CALLERS; i++)
    require(!pthread_create(&callers[i], NULL, call_repeatedly, (void *)i));
  for (int i = 0; i < CALLERS; i++) pthread_join(callers[i], NULL);
}

/* With calls that fail too, since those paths leak most easily. */
static void cycle(int number) {
  tvmprec_model *model = tvmprec_create(1 + number % 2);
  int64_t past_the_table[] = {0, INDICES, 0};
  tvmprec_tensor wrong[COUNT] = {samples[0][0], samples[0][1]}, outputs[COUNT];
  wrong[1].data = past_the_table;
  require(!tvmprec_create(-1) && tvmprec_run(model, wrong, COUNT, outputs, COUNT));
  wrong[0].rank--;
  require(tvmprec_run(model, wrong, COUNT, outputs, COUNT));
  run_and_compare(model, number % SAMPLES);
  tvmprec_destroy(model);
}

static int entries_in(const char *path) {
  DIR *folder = opendir(path);
  int count = 0;
  while (readdir(folder)) count++;
  closedir(folder);
  return count;
}

/* A thread that was not joined keeps its stack, so it shows in the mapped pages. */
static void print_resources(void) {
  long pages = 0;
  FILE *file = fopen("/proc/self/statm", "r");
  require(fscanf(file, "%ld", &pages) == 1);
  fclose(file);
  int files = entries_in("/proc/self/fd");
  printf("%ld pages, %d files, %d heap bytes\n", pages, files, mallinfo().uordblks);
}

static void create_and_destroy(void) {
  print_resources(); /* This and the first cycles fill libc's caches. */
  for (int i = 0; i < repeats; i++) {
    if (i == WARM_UP_CYCLES) print_resources();
    cycle(i);
  }
  print_resources();
}

int main(int argc, char **argv) {
  require(argc == 3);
  repeats = atoi(argv[2]);
  prepare();
  strcmp(argv[1], "cycles") ? call_from_many_threads() : create_and_destroy();
  printf("%d runs, %d differ\n", runs, differing);
  return 0;
}
