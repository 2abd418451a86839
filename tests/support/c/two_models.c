/* Feeds one model's output to another, and prints both. Each takes and gives four floats. */
#include <stdio.h>

#include "first.h"
#include "second.h"

static void print(const float *x) { printf("%g %g %g %g\n", x[0], x[1], x[2], x[3]); }

int main(void) {
  first_model *first = first_create(2);
  second_model *second = second_create(2);
  float values[] = {-2, -1, 1, 2};

  first_tensor x, y;
  first_input(0, &x);
  x.data = values;
  if (first_run(first, &x, 1, &y, 1)) return 1;

  second_tensor passed = {y.data, y.shape, y.rank, y.dtype}, z;
  if (second_run(second, &passed, 1, &z, 1)) return 1;

  print(y.data);
  print(z.data);
  first_destroy(first);
  second_destroy(second);
  return 0;
}
