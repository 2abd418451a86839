/* Prints when someone speaks, with Silero VAD. The LSTM's state stays in the handle.
 *
 *   tvmprec compile silero_vad_openvino_16k.onnx -o model.so --state state=stateN
 *   cc voice.c -I. -L. -l:model.so -Wl,-rpath,'$ORIGIN' -o voice
 *   arecord -t raw -f S16_LE -r 16000 | ./voice
 *
 * It reads 16-bit mono samples at 16 kHz. The model is from github.com/snakers4/silero-vad.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

/* The model takes a frame behind the end of the one before. */
enum { RATE = 16000, FRAME = 512, CONTEXT = 64 };
static const float STARTS = 0.5f, ENDS = 0.35f;

static int fail(void) {
  fprintf(stderr, "%s\n", tvmprec_last_error());
  return EXIT_FAILURE;
}

int main(void) {
  tvmprec_model *model = tvmprec_create(1);
  if (!model) return fail();
  float window[CONTEXT + FRAME] = {0}, probability;
  const int64_t shape[] = {1, CONTEXT + FRAME}, one[] = {1, 1};
  const tvmprec_tensor input = {window, shape, 2, 1};
  int16_t frame[FRAME];
  double now = 0, start = -1;
  for (; fread(frame, sizeof *frame, FRAME, stdin) == FRAME; now += (double)FRAME / RATE) {
    memcpy(window, window + FRAME, CONTEXT * sizeof *window);
    for (int i = 0; i < FRAME; i++) window[CONTEXT + i] = frame[i] / 32768.0f;
    tvmprec_tensor output = {&probability, one, 2, 1};
    if (tvmprec_run_into(model, &input, 1, &output, 1)) return fail();
    if (start < 0 && probability >= STARTS) start = now;
    if (start >= 0 && probability < ENDS) {
      printf("%.3f %.3f\n", start, now);
      fflush(stdout);
      start = -1;
    }
  }
  if (start >= 0) printf("%.3f %.3f\n", start, now);
  tvmprec_destroy(model);
  return EXIT_SUCCESS;
}
