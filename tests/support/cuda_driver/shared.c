/* Shared memory that knows who touched each byte since the last barrier, and so finds races. */
#include <string.h>

#include "machine.h"

enum { MOST_BYTES = 228 << 10, MOST_THREADS = 1024, MOST_COPIES = 256, SEVERAL = -1 };

static unsigned char memory[MOST_BYTES];
static struct use {
  unsigned written, read; /* the phases. A phase ends with a barrier. */
  short writer, reader, in_flight;
} uses[MOST_BYTES];
static struct queue {
  struct copy {
    const void *from;
    int at, bytes, group;
  } copies[MOST_COPIES];
  int count, groups;
} queues[MOST_THREADS];
static unsigned phase;
static int size;

void machine_next_phase(void) { phase++; }

void machine_start_block(int shared_bytes) {
  size = shared_bytes, phase++;
  memset(uses, 0, size * sizeof *uses);
  for (int i = 0; size && i < MOST_THREADS; i++) queues[i].count = 0;
}

void machine_end_thread(void) {
  if (size && queues[machine_thread].count) machine_fault("ends with a copy in flight");
}

static void check_place(int at, int bytes) {
  if (at < 0 || at + bytes > size) machine_fault("shared byte %d is out of bounds", at);
  if (at % bytes) machine_fault("shared byte %d is misaligned for %d bytes", at, bytes);
}

static void note_write(int at, int bytes, int in_flight) {
  check_place(at, bytes);
  for (struct use *use = uses + at; use < uses + at + bytes; use++) {
    if (use->in_flight || (use->written == phase && use->writer != machine_thread) ||
        (use->read == phase && use->reader != machine_thread))
      machine_fault("a write races on shared byte %d", at);
    use->written = phase, use->writer = machine_thread, use->in_flight = in_flight;
  }
}

static void read_as(int reader, void *to, int at, int bytes) {
  check_place(at, bytes);
  for (struct use *use = uses + at; use < uses + at + bytes; use++) {
    if (use->in_flight || (use->written == phase && use->writer != reader))
      machine_fault("a read races on shared byte %d", at);
    if (!use->written) machine_fault("shared byte %d was never written", at);
    use->reader = use->read == phase && use->reader != reader ? SEVERAL : reader;
    use->read = phase;
  }
  memcpy(to, memory + at, bytes);
}

void machine_read_shared(void *to, int at, int bytes) { read_as(machine_thread, to, at, bytes); }
void machine_read_shared_together(void *to, int at, int bytes) { read_as(SEVERAL, to, at, bytes); }

void machine_write_shared(const void *from, int at, int bytes) {
  note_write(at, bytes, 0);
  memcpy(memory + at, from, bytes);
}

void machine_copy_async(const void *from, int at, int bytes) {
  struct queue *queue = &queues[machine_thread];
  if (queue->count == MOST_COPIES) machine_fault("has more copies in flight than we can emulate");
  note_write(at, bytes, 1);
  queue->copies[queue->count++] = (struct copy){from, at, bytes, queue->groups};
}

void machine_commit(void) { queues[machine_thread].groups++; }

/* A copy lands at the last moment that the hardware allows. */
void machine_wait(int pending) {
  static const char zeros[16];
  struct queue *queue = &queues[machine_thread];
  struct copy *copy = queue->copies;
  for (; queue->count && copy->group < queue->groups - pending; copy++, queue->count--) {
    for (int i = 0; i < copy->bytes; i++) uses[copy->at + i].in_flight = 0;
    machine_write_shared(copy->from ? copy->from : zeros, copy->at, copy->bytes);
  }
  memmove(queue->copies, copy, queue->count * sizeof *copy);
}
