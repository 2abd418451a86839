"""ONNX Runtime with the calls of a handle that has state. It feeds the caches back itself."""

from pathlib import Path

import numpy as np
import onnxruntime

from .workloads import Feed

_PAST, _PRESENT = "past_key_values.", "present."


class FedBack:
    def __init__(self, model: Path, threads: int, head_size: int = 64) -> None:
        """`head_size` is for a file that leaves it symbolic."""
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        self._session = onnxruntime.InferenceSession(model, options)
        self.inputs = [x for x in self._session.get_inputs() if not x.name.startswith(_PAST)]
        self._names = [x.name for x in self._session.get_outputs()]
        self._empty = {
            x.name: np.zeros((1, x.shape[1], 0, size if isinstance(size, int) else head_size), "f4")
            for x in self._session.get_inputs()
            if x.name.startswith(_PAST)
            for size in x.shape[-1:]
        }
        self._kept: Feed = dict(self._empty)

    def reset(self) -> None:
        self._kept |= self._empty

    def bind(self, inputs: Feed) -> None:
        self._kept |= inputs

    def run(self, inputs: Feed) -> Feed:
        results = dict(zip(self._names, self._session.run(None, self._kept | inputs), strict=True))
        for name in self._empty:
            if (grown := results.pop(name.replace(_PAST, _PRESENT))).size:
                self._kept[name] = grown
        return results
