/* A libcuda.so.1 for tests, written against the real cuda.h and stricter than the real driver.
   Work waits in its stream until that is synchronized. TEST_GPU_CAPABILITY says which GPU it is. */
#define _GNU_SOURCE
#include <cuda.h>
#include <dlfcn.h>
#include <pthread.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "machine.h"

typedef struct {
  enum { COPY, FILL, KERNEL, EVENT } kind;
  void *to;
  const void *from;
  size_t bytes;
  unsigned blocks, threads;
  uint64_t *values;
} operation;
typedef struct { operation *items; int count; } list;

struct CUctx_st { int retained; };
struct CUfunc_st { const machine_kernel *kernel; unsigned most_shared; struct CUfunc_st *next; };
struct CUmod_st { void *library; CUfunction functions; };
struct CUevent_st { double seconds; };
struct CUgraph_st { list work; };
struct CUgraphExec_st { list work; };
struct CUstream_st { list work; CUgraph captured; };

static struct CUctx_st primary;
static struct block { char *start; size_t bytes; int is_host; struct block *next; } *blocks;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static __thread int pushed, capturing;
static __thread char fault[512];
static _Atomic int started;
_Atomic int test_live_objects, test_graph_launches, test_plain_launches;
_Atomic size_t test_uploaded_bytes;

#define NEED(condition, error) if (!(condition)) return CUDA_ERROR_##error
#define IN_CONTEXT NEED(pushed && primary.retained, INVALID_CONTEXT)
#define NOT_CAPTURING NEED(!capturing, STREAM_CAPTURE_UNSUPPORTED)
#define CREATE(handle) (test_live_objects++, *(handle) = calloc(1, sizeof **(handle)), CUDA_SUCCESS)
#define DESTROY(handle) (test_live_objects--, free(handle), CUDA_SUCCESS)

static int setting(const char *name, int usual) { return getenv(name) ? atoi(getenv(name)) : usual; }
static int capability(void) { return setting("TEST_GPU_CAPABILITY", 86); }

static unsigned most_shared_bytes(void) {
  int c = capability();
  return 1024 * (c == 75 ? 64 : c == 80 || c == 87 ? 163 : c == 90 ? 227 : 99);
}

CUresult cuInit(unsigned flags) {
  const char *visible = getenv("CUDA_VISIBLE_DEVICES");
  NEED(!flags, INVALID_VALUE);
  NEED(!visible || *visible, NO_DEVICE);
  started = 1;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char **text) {
  *text = error == CUDA_ERROR_LAUNCH_FAILED ? fault
          : error == CUDA_ERROR_NO_DEVICE ? "no CUDA-capable device is detected"
          : error == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : "the test driver refuses";
  return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version) { return *version = setting("TEST_GPU_DRIVER", 12020), 0; }

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
  NEED(started, NOT_INITIALIZED);
  NEED(!ordinal, INVALID_DEVICE);
  return *device = 0;
}

CUresult cuDeviceGetName(char *name, int length, CUdevice device) {
  return snprintf(name, length, "Emulated GPU"), 0;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device) {
  int is_major = which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
  NEED(is_major || which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, INVALID_VALUE);
  return *value = is_major ? capability() / 10 : capability() % 10, 0;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  test_live_objects++, __atomic_add_fetch(&primary.retained, 1, __ATOMIC_SEQ_CST);
  return *context = &primary, 0;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  NEED(primary.retained && !pushed, INVALID_CONTEXT);
  return test_live_objects--, __atomic_sub_fetch(&primary.retained, 1, __ATOMIC_SEQ_CST), 0;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  NEED(context == &primary, INVALID_CONTEXT);
  return pushed++, 0;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
  IN_CONTEXT;
  return pushed--, *context = &primary, 0;
}

/* Fresh memory holds NaN in every float type. */
static CUresult allocate(void **start, size_t bytes, int is_host) {
  IN_CONTEXT;
  NOT_CAPTURING;
  NEED(bytes, INVALID_VALUE);
  NEED(is_host || bytes <= (size_t)setting("TEST_GPU_MEMORY", 2000000000), OUT_OF_MEMORY);
  NEED(!posix_memalign(start, 256, bytes), OUT_OF_MEMORY);
  struct block *block;
  CREATE(&block);
  pthread_mutex_lock(&lock);
  *block = (struct block){memset(*start, 0xFF, bytes), bytes, is_host, blocks};
  blocks = block;
  return pthread_mutex_unlock(&lock);
}

static CUresult release(void *start, int is_host) {
  IN_CONTEXT;
  pthread_mutex_lock(&lock);
  struct block **link = &blocks, *block;
  while ((block = *link) && (block->start != start || block->is_host != is_host)) link = &block->next;
  if (block) *link = block->next;
  pthread_mutex_unlock(&lock);
  NEED(block, INVALID_VALUE);
  return free(start), DESTROY(block);
}

static int holds(const void *start, size_t bytes, int is_host) {
  int found = 0;
  pthread_mutex_lock(&lock);
  for (struct block *b = blocks; b; b = b->next)
    found |= b->is_host == is_host && b->start <= (char *)start &&
             (char *)start + bytes <= b->start + b->bytes;
  pthread_mutex_unlock(&lock);
  return found && bytes;
}

CUresult cuMemAlloc(CUdeviceptr *start, size_t bytes) { return allocate((void **)start, bytes, 0); }
CUresult cuMemHostAlloc(void **start, size_t bytes, unsigned flags) { return allocate(start, bytes, 1); }
CUresult cuMemFree(CUdeviceptr start) { return release((void *)start, 0); }
CUresult cuMemFreeHost(void *start) { return release(start, 1); }

CUresult cuMemHostGetDevicePointer(CUdeviceptr *mapped, void *start, unsigned flags) {
  NEED(holds(start, 1, 1) && !flags, INVALID_VALUE);
  return *mapped = (CUdeviceptr)start, 0;
}

/* The image lies in a library, whose source translate.py compiles for this machine. */
CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  IN_CONTEXT;
  Dl_info library, driver;
  NEED(!memcmp(image, "\177ELF", 4) && dladdr(image, &library), INVALID_IMAGE);
  dladdr(&primary, &driver);
  char *command[] = {PYTHON, TRANSLATE, (char *)library.dli_fname, (char *)driver.dli_fname, NULL};
  char path[4096] = "";
  int ends[2], code = 0;
  pid_t child;
  posix_spawn_file_actions_t actions;
  NEED(!pipe(ends), OPERATING_SYSTEM);
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, ends[1], 1);
  if (!posix_spawn(&child, PYTHON, &actions, NULL, command, environ)) waitpid(child, NULL, 0);
  posix_spawn_file_actions_destroy(&actions);
  close(ends[1]);
  FILE *answer = fdopen(ends[0], "r");
  int fields = fscanf(answer, "%d %4095[^\n]", &code, path);
  fclose(answer);
  void *kernels = fields == 2 ? dlopen(path, RTLD_NOW) : NULL;
  NEED(kernels, INVALID_IMAGE);
  NEED(code / 10 == capability() / 10 && code <= capability(), NO_BINARY_FOR_GPU);
  return CREATE(module), (*module)->library = kernels, 0;
}

CUresult cuModuleUnload(CUmodule module) {
  IN_CONTEXT;
  for (CUfunction f = module->functions, next; f; f = next) next = f->next, free(f);
  return dlclose(module->library), DESTROY(module);
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  IN_CONTEXT;
  const machine_kernel *kernel = dlsym(module->library, name);
  NEED(kernel, NOT_FOUND);
  *function = malloc(sizeof **function);
  **function = (struct CUfunc_st){kernel, 48 << 10, module->functions};
  return module->functions = *function, 0;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute which, int value) {
  IN_CONTEXT;
  NEED(which == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, INVALID_VALUE);
  NEED((unsigned)value <= most_shared_bytes(), INVALID_VALUE);
  return function->most_shared = value, 0;
}

static void append(list *work, operation item) {
  size_t bytes = item.kind == KERNEL ? (size_t)item.to * sizeof(uint64_t) : 0;
  if (bytes) item.values = memcpy(malloc(bytes), item.values, bytes);
  work->items = realloc(work->items, (work->count + 1) * sizeof item);
  work->items[work->count++] = item;
}

static void clear(list *work) {
  for (int i = 0; i < work->count; i++) free(work->items[i].values);
  free(work->items);
  *work = (list){0};
}

static CUresult enqueue(CUstream stream, operation item) {
  IN_CONTEXT;
  NEED(stream, INVALID_HANDLE);
  return append(stream->captured ? &stream->captured->work : &stream->work, item), 0;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t bytes, CUstream stream) {
  NEED(holds((void *)to, bytes, 0) && (!stream->captured || holds(from, bytes, 1)), INVALID_VALUE);
  test_uploaded_bytes += stream->captured ? 0 : bytes;
  return enqueue(stream, (operation){COPY, (void *)to, from, bytes});
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t bytes, CUstream stream) {
  NEED(holds((void *)from, bytes, 0) && holds(to, bytes, 1), INVALID_VALUE);
  return enqueue(stream, (operation){COPY, to, (void *)from, bytes});
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t bytes, CUstream stream) {
  NEED(holds((void *)to, bytes, 0), INVALID_VALUE);
  return enqueue(stream, (operation){FILL, (void *)to, NULL, bytes, value});
}

CUresult cuLaunchKernel(CUfunction function, unsigned gx, unsigned gy, unsigned gz, unsigned bx,
                        unsigned by, unsigned bz, unsigned shared, CUstream stream,
                        void **parameters, void **extra) {
  const machine_kernel *kernel = function->kernel;
  size_t count = kernel->pointers + kernel->integers;
  NEED(gx && gx < 1u << 31 && gy * gz * by * bz == 1 && !extra && count <= 512, INVALID_VALUE);
  NEED(bx && bx % 32 == 0 && bx <= 1024 && bx <= (unsigned)kernel->launch_bound, INVALID_VALUE);
  NEED(shared <= function->most_shared, INVALID_VALUE);
  uint64_t values[512] = {0};
  for (int i = 0; i < (int)count; i++) {
    memcpy(&values[i], parameters[i], i < kernel->pointers ? 8 : 4);
    void *address = (void *)values[i];
    NEED(i >= kernel->pointers || holds(address, 1, 0) || holds(address, 1, 1), INVALID_VALUE);
  }
  test_plain_launches += !stream->captured;
  return enqueue(stream, (operation){KERNEL, (void *)count, kernel, shared, gx, bx, values});
}

static const char *perform(const operation *item) {
  struct timespec now;
  void *parameters[512];
  switch (item->kind) {
    case COPY: return memcpy(item->to, item->from, item->bytes), NULL;
    case FILL: return memset(item->to, item->blocks, item->bytes), NULL;
    case EVENT:
      clock_gettime(CLOCK_MONOTONIC, &now);
      return ((CUevent)item->to)->seconds = now.tv_sec + now.tv_nsec / 1e9, NULL;
    default:
      for (size_t i = 0; i < (size_t)item->to; i++) parameters[i] = &item->values[i];
      return machine_launch(item->from, parameters, item->blocks, item->threads, item->bytes);
  }
}

CUresult cuStreamSynchronize(CUstream stream) {
  IN_CONTEXT;
  NEED(!stream->captured, STREAM_CAPTURE_UNSUPPORTED);
  const char *wrong = NULL;
  pthread_mutex_lock(&lock);
  for (int i = 0; !wrong && i < stream->work.count; i++) wrong = perform(&stream->work.items[i]);
  if (wrong) strcpy(fault, wrong);
  pthread_mutex_unlock(&lock);
  clear(&stream->work);
  return wrong ? CUDA_ERROR_LAUNCH_FAILED : CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) { IN_CONTEXT; return CREATE(stream); }
CUresult cuStreamDestroy(CUstream stream) { IN_CONTEXT; return clear(&stream->work), DESTROY(stream); }
CUresult cuEventCreate(CUevent *event, unsigned flags) { IN_CONTEXT; return CREATE(event); }
CUresult cuEventDestroy(CUevent event) { IN_CONTEXT; return DESTROY(event); }
CUresult cuGraphDestroy(CUgraph graph) { return clear(&graph->work), DESTROY(graph); }
CUresult cuGraphExecDestroy(CUgraphExec graph) { return clear(&graph->work), DESTROY(graph); }

/* In a capture, only an external record becomes a node that takes the time. */
CUresult cuEventRecordWithFlags(CUevent event, CUstream stream, unsigned flags) {
  NEED(event && (flags == CU_EVENT_RECORD_EXTERNAL) == !!stream->captured, ILLEGAL_STATE);
  return enqueue(stream, (operation){EVENT, event});
}

CUresult cuEventRecord(CUevent event, CUstream stream) { return cuEventRecordWithFlags(event, stream, 0); }

#undef cuEventElapsedTime /* Its second version needs a driver for CUDA 12.8. */
CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) {
  NEED(start->seconds && end->seconds, NOT_READY);
  return *milliseconds = 1e3 * (end->seconds - start->seconds), 0;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  IN_CONTEXT;
  NEED(!stream->captured, ILLEGAL_STATE);
  return capturing = 1, CREATE(&stream->captured);
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
  NEED(stream->captured && capturing, ILLEGAL_STATE);
  return *graph = stream->captured, stream->captured = NULL, capturing = 0;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *made, CUgraph graph, unsigned long long flags) {
  IN_CONTEXT;
  CREATE(made);
  for (int i = 0; i < graph->work.count; i++) append(&(*made)->work, graph->work.items[i]);
  return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec graph, CUstream stream) {
  IN_CONTEXT;
  NOT_CAPTURING;
  for (int i = 0; i < graph->work.count; i++) append(&stream->work, graph->work.items[i]);
  return test_graph_launches++, 0;
}
