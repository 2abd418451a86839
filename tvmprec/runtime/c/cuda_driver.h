/* The part of NVIDIA's driver API that we use. A test compares it with cuda.h. */
#pragma once

#include <stddef.h>

typedef unsigned long long rt_address;
typedef struct CUctx_st *rt_context;
typedef struct CUmod_st *rt_module;
typedef struct CUfunc_st *rt_function;
typedef struct CUstream_st *rt_stream;
typedef struct CUevent_st *rt_event;
typedef struct CUgraph_st *rt_graph;
typedef struct CUgraphExec_st *rt_executable;

enum {
  RT_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75,
  RT_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76,
  RT_CU_EVENT_RECORD_EXTERNAL = 1,
  RT_CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8,
  RT_CU_MEMHOSTALLOC_DEVICEMAP = 2,
  RT_CU_STREAM_CAPTURE_MODE_THREAD_LOCAL = 1,
  RT_CU_STREAM_NON_BLOCKING = 1,
};

#define RT_DRIVER_CALLS(X)                                                                   \
  X(cuCtxPopCurrent_v2, rt_context *)                                                        \
  X(cuCtxPushCurrent_v2, rt_context)                                                         \
  X(cuDeviceGet, int *, int)                                                                 \
  X(cuDeviceGetAttribute, int *, unsigned, int)                                              \
  X(cuDeviceGetName, char *, int, int)                                                       \
  X(cuDevicePrimaryCtxRelease_v2, int)                                                       \
  X(cuDevicePrimaryCtxRetain, rt_context *, int)                                             \
  X(cuDriverGetVersion, int *)                                                               \
  X(cuEventCreate, rt_event *, unsigned)                                                     \
  X(cuEventDestroy_v2, rt_event)                                                             \
  X(cuEventElapsedTime, float *, rt_event, rt_event)                                         \
  X(cuEventRecord, rt_event, rt_stream)                                                      \
  X(cuEventRecordWithFlags, rt_event, rt_stream, unsigned)                                   \
  X(cuFuncSetAttribute, rt_function, unsigned, int)                                          \
  X(cuGetErrorString, unsigned, const char **)                                               \
  X(cuGraphDestroy, rt_graph)                                                                \
  X(cuGraphExecDestroy, rt_executable)                                                       \
  X(cuGraphInstantiateWithFlags, rt_executable *, rt_graph, unsigned long long)              \
  X(cuGraphLaunch, rt_executable, rt_stream)                                                 \
  X(cuInit, unsigned)                                                                        \
  X(cuLaunchKernel, rt_function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
    unsigned, rt_stream, void **, void **)                                                   \
  X(cuMemAlloc_v2, rt_address *, size_t)                                                     \
  X(cuMemFreeHost, void *)                                                                   \
  X(cuMemFree_v2, rt_address)                                                                \
  X(cuMemHostAlloc, void **, size_t, unsigned)                                               \
  X(cuMemHostGetDevicePointer_v2, rt_address *, void *, unsigned)                            \
  X(cuMemcpyDtoHAsync_v2, void *, rt_address, size_t, rt_stream)                             \
  X(cuMemcpyHtoDAsync_v2, rt_address, const void *, size_t, rt_stream)                       \
  X(cuMemsetD8Async, rt_address, unsigned char, size_t, rt_stream)                           \
  X(cuModuleGetFunction, rt_function *, rt_module, const char *)                             \
  X(cuModuleLoadData, rt_module *, const void *)                                             \
  X(cuModuleUnload, rt_module)                                                               \
  X(cuStreamBeginCapture_v2, rt_stream, unsigned)                                            \
  X(cuStreamCreate, rt_stream *, unsigned)                                                   \
  X(cuStreamDestroy_v2, rt_stream)                                                           \
  X(cuStreamEndCapture, rt_stream, rt_graph *)                                               \
  X(cuStreamSynchronize, rt_stream)

typedef struct {
#define RT_MEMBER(name, ...) unsigned (*name)(__VA_ARGS__);
  RT_DRIVER_CALLS(RT_MEMBER)
#undef RT_MEMBER
  int device;
  char name[256];
} rt_driver;

/* Opens the driver and finds a GPU that runs code for `capability`. Non-zero on failure. */
int rt_driver_open(rt_driver *driver, int capability);

/* Unless `status` is 0, records it as the last error and returns 1. */
int rt_driver_failed(const rt_driver *driver, unsigned status, const char *call);
