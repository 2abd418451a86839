/* Calls a model in the way that argv[1] names, and prints what happened for the test to judge.
   The model's inputs are float32 and then int64, and it has two outputs. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

enum { COUNT = 2, MOST_BYTES = 1 << 16, FLOAT32 = 1, FLOAT64 = 11 };

static tvmprec_model *model;
static tvmprec_tensor inputs[COUNT], outputs[COUNT];
static _Alignas(64) char storage[COUNT][MOST_BYTES];

/* A program's own definitions take the place of libc's, in every library and thread. */
static _Atomic int allocations;
void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t),
    *__libc_memalign(size_t, size_t);
void *malloc(size_t bytes) { return allocations++, __libc_malloc(bytes); }
void *calloc(size_t count, size_t bytes) { return allocations++, __libc_calloc(count, bytes); }
void *realloc(void *old, size_t bytes) { return allocations++, __libc_realloc(old, bytes); }
void *aligned_alloc(size_t to, size_t bytes) { return allocations++, __libc_memalign(to, bytes); }
int posix_memalign(void **out, size_t to, size_t bytes) { return !(*out = aligned_alloc(to, bytes)); }

static size_t size_of(const tvmprec_tensor *tensor) {
  size_t bytes = tensor->dtype == FLOAT32 ? 4 : 8;
  for (int axis = 0; axis < tensor->rank; axis++) bytes *= tensor->shape[axis];
  return bytes;
}

static int run(void) { return tvmprec_run(model, inputs, COUNT, outputs, COUNT); }

/* Reads the inputs from stdin to just past an aligned address, and writes the outputs to stdout. */
static int run_misaligned(void) {
  for (int i = 0; i < COUNT; i++) {
    inputs[i].data = storage[i] + 1;
    if (!fread(inputs[i].data, size_of(&inputs[i]), 1, stdin)) return 1;
  }
  if (run()) return 1;
  for (int i = 0; i < COUNT; i++) fwrite(outputs[i].data, size_of(&outputs[i]), 1, stdout);
  return 0;
}

static int count_allocations(int in_create) {
  int before = allocations, failed = 0;
  int64_t shape[4], low, high;
  inputs[0].shape = shape;
  for (int i = 0; i < 10; i++) {
    for (int axis = 0; axis < inputs[0].rank; axis++) {
      failed |= tvmprec_input_range(0, axis, &low, &high);
      shape[axis] = low + i % (high - low + 1);
    }
    failed |= run();
  }
  printf("%d %d\n", in_create, allocations - before);
  return failed;
}

static void *fail_differently(void *unused) {
  printf("%s\n", tvmprec_last_error());
  tvmprec_run(NULL, inputs, COUNT, outputs, COUNT);
  printf("%s\n", tvmprec_last_error());
  return unused;
}

static int fail_on_two_threads(void) {
  pthread_t other;
  tvmprec_create(-1);
  if (pthread_create(&other, NULL, fail_differently, NULL) || pthread_join(other, NULL)) return 1;
  printf("%s\n", tvmprec_last_error());
  return 0;
}

/* Prints the status and the message, and returns whether the handle is broken afterwards. */
static int make_mistake(const char *mistake) {
  tvmprec_tensor wrong[COUNT] = {inputs[0], inputs[1]}, *given = wrong, *results = outputs;
  tvmprec_model *handle = model;
  const int64_t other_shape[] = {1, 8, 12, 13};
  int input_count = COUNT, output_count = COUNT;
  if (!strcmp(mistake, "type")) wrong[0].dtype = FLOAT64;
  if (!strcmp(mistake, "second-type")) wrong[1].dtype = FLOAT32;
  if (!strcmp(mistake, "shape")) wrong[0].shape = other_shape;
  if (!strcmp(mistake, "rank")) wrong[0].rank--;
  if (!strcmp(mistake, "negative-rank")) wrong[0].rank = -1;
  if (!strcmp(mistake, "input-count")) input_count--;
  if (!strcmp(mistake, "output-count")) output_count--;
  if (!strcmp(mistake, "null-data")) wrong[0].data = NULL;
  if (!strcmp(mistake, "null-shape")) wrong[0].shape = NULL;
  if (!strcmp(mistake, "null-model")) handle = NULL;
  if (!strcmp(mistake, "null-inputs")) given = NULL;
  if (!strcmp(mistake, "null-outputs")) results = NULL;
  int status = tvmprec_run(handle, given, input_count, results, output_count);
  printf("%d %s\n", status, tvmprec_last_error());
  return run();
}

int main(int argc, char **argv) {
  int before = allocations;
  if (argc != 2 || !(model = tvmprec_create(2))) return 1;
  int in_create = allocations - before;
  for (int i = 0; i < COUNT; i++) {
    tvmprec_input(i, &inputs[i]);
    inputs[i].data = storage[i];
  }
  int failed = !strcmp(argv[1], "misaligned")    ? run_misaligned()
               : !strcmp(argv[1], "allocations") ? count_allocations(in_create)
               : !strcmp(argv[1], "threads")     ? fail_on_two_threads()
                                                 : make_mistake(argv[1]);
  tvmprec_destroy(model);
  tvmprec_destroy(NULL);
  return failed;
}
