/* Each thread's latest failure. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "engine.h"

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
  if (!message && (message = malloc(RT_MESSAGE_BYTES))) pthread_setspecific(message_key, message);
  va_list values;
  va_start(values, format);
  if (message) vsnprintf(message, RT_MESSAGE_BYTES, format, values);
  va_end(values);
  return 1;
}

const char *tvmprec_last_error(void) {
  const char *message = has_message_key ? pthread_getspecific(message_key) : NULL;
  return message ? message : "";
}
