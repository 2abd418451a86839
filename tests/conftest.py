"""A run of the tests has a kernel cache of its own, which its workers and their children share."""

import os
import tempfile

import platformdirs
import pytest


def pytest_configure(config):
    if hasattr(config, "workerinput"):  # A worker of xdist inherits the environment.
        return
    folder, patch = tempfile.TemporaryDirectory(prefix="tvmprec-tests-"), pytest.MonkeyPatch()
    config.add_cleanup(folder.cleanup)
    config.add_cleanup(patch.undo)
    # zig keeps its own: filling a new one takes seconds for each kind of machine.
    if "ZIG_GLOBAL_CACHE_DIR" not in os.environ:
        patch.setenv("ZIG_GLOBAL_CACHE_DIR", platformdirs.user_cache_dir("zig"))
    patch.setenv("XDG_CACHE_HOME", folder.name)
    patch.delenv("TVMPREC_NO_CACHE", raising=False)
