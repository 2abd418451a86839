/* Runs a grid. The order of blocks and of threads changes, since a GPU promises none. */
#undef _FORTIFY_SOURCE /* Its longjmp refuses to change stacks. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include "machine.h"

enum { WARP = 32, MOST_THREADS = 1024, STACK_BYTES = 256 << 10 };
typedef enum { READY, IN_WARP, IN_BARRIER, DONE } state;

int machine_thread, machine_block;
static struct fiber {
  jmp_buf place;
  void *stack;
  state state;
} fibers[MOST_THREADS];
static struct warp {
  void (*work)(void **);
  void *lanes[WARP];
  int arrived;
} warps[MOST_THREADS / WARP];
static jmp_buf scheduler, launcher;
static const machine_kernel *kernel;
static void **parameters;
static int threads, at_barrier, flags, any_flag;
static char message[512], buffer_uses[512];

void machine_fault(const char *format, ...) {
  int used = snprintf(message, sizeof message, "%s, block %d, thread %d: ", kernel->name,
                      machine_block, machine_thread);
  va_list values;
  va_start(values, format);
  vsnprintf(message + used, sizeof message - used, format, values);
  va_end(values);
  _longjmp(launcher, 1);
}

void machine_use_buffer(int number, int is_write) {
  if ((buffer_uses[number] |= 1 << is_write) == 3)
    machine_fault("buffer %d is written, but also read as if constant", number);
}

static void pause_in(state waiting) {
  fibers[machine_thread].state = waiting;
  if (!_setjmp(fibers[machine_thread].place)) _longjmp(scheduler, 1);
}

static void fiber_main(void) {
  for (;;) {
    pause_in(DONE);
    kernel->body(parameters);
    machine_end_thread();
  }
}

static void make_fiber(int thread) {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = (stack_t){.ss_sp = malloc(STACK_BYTES), .ss_size = STACK_BYTES};
  fibers[machine_thread = thread].stack = context.uc_stack.ss_sp;
  makecontext(&context, fiber_main, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
}

static __attribute__((noinline)) void resume(int thread) {
  if (!_setjmp(scheduler)) _longjmp(fibers[machine_thread = thread].place, 1);
}

int machine_barrier(int flag) {
  flags |= flag;
  if (++at_barrier == threads) {
    any_flag = flags, at_barrier = flags = 0;
    machine_next_phase();
    for (int i = 0; i < threads; i++) fibers[i].state = READY;
    pause_in(READY);
  } else {
    pause_in(IN_BARRIER);
  }
  return any_flag;
}

void machine_meet_warp(void (*work)(void **), void *own) {
  int first = machine_thread / WARP * WARP;
  struct warp *warp = &warps[first / WARP];
  if (warp->arrived && warp->work != work) machine_fault("a warp's lanes have diverged");
  warp->work = work, warp->lanes[machine_thread - first] = own;
  if (++warp->arrived < WARP) return pause_in(IN_WARP);
  work(warp->lanes);
  warp->arrived = 0;
  for (int i = first; i < first + WARP; i++) fibers[i].state = READY;
}

/* Each warp runs as far as it can before the next, which is the worst case for a lost barrier. */
static void run_block(int backwards) {
  for (int i = 0; i < threads; i++) fibers[i].state = READY;
  for (int i = 0; i < threads / WARP; i++) warps[i].arrived = 0;
  at_barrier = flags = 0;
  for (int moved = 1; moved;) {
    moved = 0;
    for (int warp = 0; warp < threads; warp += WARP)
      for (int again = 1; again;) {
        again = 0;
        for (int i = warp; i < warp + WARP; i++) {
          int thread = backwards ? threads - 1 - i : i;
          if (fibers[thread].state == READY) resume(thread), again = moved = 1;
        }
      }
  }
  for (machine_thread = 0; machine_thread < threads; machine_thread++)
    if (fibers[machine_thread].state != DONE) machine_fault("waits for a thread that never comes");
}

const char *machine_launch(const machine_kernel *launched, void **values, int blocks, int count,
                           int shared_bytes) {
  static unsigned launches;
  kernel = launched, parameters = values, threads = count, launches++;
  if (!strncmp(kernel->name, "peak", 4)) blocks = 1; /* It writes nothing, and would take hours. */
  memset(buffer_uses, 0, sizeof buffer_uses);
  if (_setjmp(launcher)) {
    for (int i = 0; i < MOST_THREADS; i++) free(fibers[i].stack), fibers[i].stack = NULL;
    return message;
  }
  for (int i = 0; i < threads; i++)
    if (!fibers[i].stack) make_fiber(i);
  for (int i = 0; i < blocks; i++) {
    machine_block = launches % 3 ? i : blocks - 1 - i;
    machine_start_block(shared_bytes);
    run_block((launches + i) % 2);
  }
  return NULL;
}
