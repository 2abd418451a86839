"""All the code that turns a kernel's key into machine code, as text for the cache's keys."""

import functools
import hashlib
import os
import sys
from pathlib import Path

import numpy as np
import tvm
import tvm_ffi

from ..support import IMPORTED_NS

_PACKAGE = Path(__file__).parents[1]


def code_version() -> str | None:
    """None if the source files may not be the code that this process runs."""
    try:
        digest, sources = _source_digest()
        # Python keeps running what it imported, even after an edit or an upgrade.
        if Path(__file__) not in sources or any(
            max(status.st_mtime_ns, status.st_ctime_ns) >= IMPORTED_NS
            for status in map(os.stat, sources)
        ):
            return None
    except OSError:
        return None
    versions = sys.version, np.__version__, tvm.__version__, tvm_ffi.__version__
    return repr((digest, versions, str(tvm.transform.PassContext.current())))


@functools.cache
def _source_digest() -> tuple[str, list[Path]]:
    """Of the whole package, since a list of the files that shape kernels could miss one."""
    sources = sorted(
        Path(folder, name)
        for folder, _, names in os.walk(_PACKAGE, followlinks=True)
        for name in names
        if name.endswith((".py", ".cuh"))
    )
    digest = hashlib.sha256()
    for path in sources:
        digest.update(os.fsencode(path.relative_to(_PACKAGE)))
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest(), sources
