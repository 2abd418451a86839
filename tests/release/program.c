/* Makes each call of the release's header on `small.onnx`, compiled for batches of 1 and 2.
   Reads two images from standard input, and writes their scores to standard output. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "small.h"

#define CHECK(condition)                                                                \
  do {                                                                                  \
    if (!(condition)) {                                                                 \
      fprintf(stderr, "line %d: %s. %s\n", __LINE__, #condition, tvmprec_last_error()); \
      exit(1);                                                                          \
    }                                                                                   \
  } while (0)

enum { FLOAT32 = 1, PIXELS = 3 * 8 * 8, SCORES = 4 };

static int is(const char *got, const char *want) { return got && !strcmp(got, want); }

int main(void) {
  static float pixels[2 * PIXELS];
  tvmprec_tensor input, output;
  tvmprec_model *model = tvmprec_create(1);
  CHECK(model && fread(pixels, sizeof pixels, 1, stdin) == 1);

  CHECK(strstr(tvmprec_info(), "\"format_version\""));
  CHECK(tvmprec_input_count() == 1 && tvmprec_output_count() == 1);
  CHECK(is(tvmprec_input(0, &input), "x") && !tvmprec_input(1, NULL));
  CHECK(!input.data && input.rank == 4 && input.shape[0] == 1 && input.dtype == FLOAT32);
  CHECK(is(tvmprec_output(0, &output), "y") && !tvmprec_output(1, NULL));
  CHECK(output.rank == 2 && output.shape[1] == SCORES);

  CHECK(tvmprec_variant_count() == 2 && !tvmprec_variant_input(2, 0, NULL));
  CHECK(is(tvmprec_variant_output(1, 0, &output), "y") && output.shape[0] == 2);
  CHECK(is(tvmprec_variant_input(1, 0, &input), "x") && input.shape[0] == 2);
  input.data = pixels;
  CHECK(tvmprec_run(model, &input, 0, &output, 1) != 0 && *tvmprec_last_error());
  CHECK(tvmprec_run(model, &input, 1, &output, 1) == 0);
  CHECK(output.dtype == FLOAT32 && output.rank == 2 && output.shape[0] == 2);
  CHECK(fwrite(output.data, sizeof(float), 2 * SCORES, stdout) == 2 * SCORES);

  CHECK(tvmprec_layer_count() == 2 && is(tvmprec_layer_name(0), "/stem") && !tvmprec_layer_name(2));
  CHECK(tvmprec_layer_seconds(model, 0) >= 0 && tvmprec_layer_seconds(model, 2) < 0);
  CHECK(tvmprec_layer_peak(model, 0) > 0 && tvmprec_layer_peak(model, 2) < 0);

  tvmprec_destroy(model);
  tvmprec_destroy(NULL);
  return 0;
}
