/* Prints the names of a model's input and output. It is both C99 and C++. */
#include "model.h" /* First, since it must stand on its own. */

#include <stdio.h>

int main(void) {
  printf("%s%c%s", tvmprec_input(0, NULL), 0, tvmprec_output(0, NULL));
  return 0;
}
