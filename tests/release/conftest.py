import shutil

import numpy as np
import pytest
from PIL import Image

from tests.release.common import STORED


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    """Resuming writes to a checkpoint and a log, so no test works on the stored files."""
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))


@pytest.fixture
def photo(tmp_path):
    """The pixels of the one image in the folder `photos`."""
    pixels = np.random.default_rng(0).integers(0, 256, (10, 12, 3), "uint8")
    (folder := tmp_path / "stored/photos").mkdir()
    Image.fromarray(pixels).save(folder / "photo.png")
    return pixels
