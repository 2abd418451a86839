"""Which GPU a CUDA library would run on here."""

import ctypes
from dataclasses import dataclass

_MAJOR, _MINOR = 75, 76  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_...
_OLDEST_DRIVER = 12000


@dataclass(frozen=True)
class VisibleGpu:
    name: str
    capability: int  # 86 is 8.6

    def runs(self, capability: int) -> bool:
        return self.capability // 10 == capability // 10 and self.capability >= capability


def visible_gpu() -> VisibleGpu | None:
    """The first that the driver lists, which CUDA_VISIBLE_DEVICES can change.

    None if the driver is too old to load a library.
    """
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version, device, major, minor = (ctypes.c_int() for _ in range(4))
    name = ctypes.create_string_buffer(256)
    if (
        driver.cuDriverGetVersion(ctypes.byref(version))
        or version.value < _OLDEST_DRIVER
        or driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), 0)
        or driver.cuDeviceGetName(name, len(name), device)
        or driver.cuDeviceGetAttribute(ctypes.byref(major), _MAJOR, device)
        or driver.cuDeviceGetAttribute(ctypes.byref(minor), _MINOR, device)
    ):
        return None
    return VisibleGpu(name.value.decode(errors="replace"), 10 * major.value + minor.value)
