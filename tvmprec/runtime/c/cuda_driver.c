/* Opens NVIDIA's driver, and says what is missing where there is no GPU to run on. */
#include "cuda_driver.h"

#include <dlfcn.h>
#include <stdio.h>

#include "cuda_stages.h"
#include "engine.h"

enum { OLDEST_DRIVER = 12000 };

static const char *status_text(const rt_driver *driver, unsigned status) {
  const char *text = NULL;
  return !driver->cuGetErrorString(status, &text) && text ? text : "unknown error";
}

int rt_driver_failed(const rt_driver *driver, unsigned status, const char *call) {
  return status && rt_fail("The NVIDIA driver failed in %s: %s (error %u).", call,
                           status_text(driver, status), status);
}

static int find_calls(rt_driver *driver) {
  /* It is never closed, since its threads and exit handlers outlive any one model. */
  void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NODELETE);
  if (!library)
    return rt_fail("There is no NVIDIA driver (%.400s). Install one, or compile for a CPU.",
                   dlerror());
  int version = 0, is_whole = 1;
#define RT_FIND(name, ...) is_whole &= !!(*(void **)&driver->name = dlsym(library, #name));
  RT_DRIVER_CALLS(RT_FIND)
  /* A stub of the driver fails here, and is then reported as having no GPU. */
  if (is_whole && (driver->cuDriverGetVersion(&version) || version >= OLDEST_DRIVER)) return 0;
  return rt_fail("The NVIDIA driver is too old. Install one for CUDA 12 or later (525 and up).");
}

int rt_driver_open(rt_driver *driver, int capability) {
  if (find_calls(driver)) return 1;
  int major = 0, minor = 0;
  unsigned status = driver->cuInit(0);
  if (!status) status = driver->cuDeviceGet(&driver->device, 0);
  if (!status) status = driver->cuDeviceGetName(driver->name, sizeof driver->name, driver->device);
  if (!status)
    status = driver->cuDeviceGetAttribute(&major, RT_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                                          driver->device);
  if (!status)
    status = driver->cuDeviceGetAttribute(&minor, RT_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
                                          driver->device);
  if (status)
    return rt_fail("The NVIDIA driver found no usable GPU (%s). Check nvidia-smi and "
                   "CUDA_VISIBLE_DEVICES, or compile for a CPU.",
                   status_text(driver, status));
  if (major == capability / 10 && minor >= capability % 10) return 0;
  int has_target = 0;
  for (const int *target = rt_host_capabilities; *target; target++)
    has_target |= *target == 10 * major + minor;
  char advice[64] = "No CUDA target runs on it here, so compile for a CPU";
  if (has_target) snprintf(advice, sizeof advice, "Compile for cuda-sm%d%d", major, minor);
  return rt_fail("The GPU, %s, has compute capability %d.%d, and cannot run code for cuda-sm%d. %s.",
                 driver->name, major, minor, capability, advice);
}
