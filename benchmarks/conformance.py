"""Runs ONNX's own operator tests in fp32, and rewrites their table in docs/operators.md.

A test counts if its tensors are plain numbers and ONNX Runtime passes it. Every input but the
first becomes a constant, as weights, axes and shapes are in a real model.
"""

import argparse
import copy
import re
import sys
import tempfile
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx.backend.test.case.node import collect_testcases

import tvmprec
from tvmprec.support.errors import InternalError

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"
_TABLE = re.compile(r"(?<=<!-- conformance -->\n).*(?=<!-- /conformance -->)", re.DOTALL)
_LEFT_OUT = ("_expanded", "bernoulli", "random", "training_dropout")
_OLDEST_OPSET, _NEWEST_OPSET = 7, 28  # that ONNX Runtime runs
_GROUPS = ("All", "Some", "All, once every input is a constant", "None")


@dataclass(frozen=True)
class Case:
    name: str
    model: onnx.ModelProto
    inputs: dict[str, np.ndarray]
    outputs: list[np.ndarray]

    @property
    def operator(self) -> str:
        return str(self.model.graph.node[-1].op_type)

    def accepts(self, results: Sequence[np.ndarray]) -> bool:
        return len(results) == len(self.outputs) and all(map(_agree, results, self.outputs))

    def counts(self) -> bool:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        try:
            session = onnxruntime.InferenceSession(self.model.SerializeToString(), options)
            return self.accepts(session.run(None, self.inputs))
        except Exception:  # Its errors share no base class.
            return False

    def verdict(self, folder: Path) -> tuple[str, str]:
        """Which of "passed", "refused", "crashed" and "wrong", with the error's message."""
        shapes = {name: array.shape for name, array in self.inputs.items()}
        try:
            report = tvmprec.compile(self.model, folder / "model.so", shapes=shapes)
            with tvmprec.load(report.library, threads=1) as loaded:
                results = list(loaded.run(self.inputs).values())
        except InternalError as bug:
            return "crashed", str(bug)
        except tvmprec.Error as refusal:
            return "refused", str(refusal)
        return "passed" if self.accepts(results) else "wrong", ""

    def on_constants(self) -> "Case":
        """With the first input a constant too, as a size or a count is in a real model."""
        model = copy.deepcopy(self.model)
        for name, array in self.inputs.items():
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        model.graph.input[0].name = unread = "unread"  # A model needs an input.
        return Case(self.name, model, {unread: array}, self.outputs)


def _agree(got: np.ndarray, want: np.ndarray) -> bool:
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return False
    relative, absolute = (1e-2, 1e-3) if want.dtype == np.float16 else (1e-3, 1e-5)
    if want.dtype.kind == "f":
        return bool(np.allclose(got, want, relative, absolute, equal_nan=True))
    return bool(np.array_equal(got, want))


def _array(value: object) -> np.ndarray | None:
    value = onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value
    is_plain = isinstance(value, np.ndarray | np.generic) and value.dtype.char in "?bBhHiIlLqQefd"
    return np.asarray(value) if is_plain else None


def cases() -> Iterator[Case]:
    with warnings.catch_warnings(action="ignore"):
        collected = collect_testcases()
    for test in collected:
        if test.model is None or not test.data_sets or any(x in test.name for x in _LEFT_OUT):
            continue
        given, wanted = test.data_sets[0]
        inputs, outputs = ([x for x in map(_array, xs) if x is not None] for xs in (given, wanted))
        if not inputs or (len(inputs), len(outputs)) != (len(given), len(wanted)):
            continue
        graph = test.model.graph
        for opset in test.model.opset_import:
            if not opset.domain:
                opset.version = min(max(opset.version, _OLDEST_OPSET), _NEWEST_OPSET)
        for port, array in zip(graph.input[1:], inputs[1:], strict=True):
            graph.initializer.append(onnx.numpy_helper.from_array(array, port.name))
        del graph.input[1:]
        yield Case(test.name, test.model, {graph.input[0].name: inputs[0]}, outputs)


def table(verdicts: Mapping[str, Counter[str]], on_constants: Counter[str]) -> str:
    """`on_constants` counts each operator's refused tests that pass with no run-time input."""
    total = sum(verdicts.values(), Counter())
    groups = defaultdict(list)
    for operator, counts in sorted(verdicts.items()):
        passed, tests = counts["passed"], counts.total()
        group = "All" if passed == tests else "Some" if passed else "None"
        group = _GROUPS[2] if on_constants[operator] == tests else group
        groups[group].append(f"{operator} ({f'{passed}/' * (group == 'Some')}{tests})")
    rows = [f"| {name} | {', '.join(groups[name])} |\n" for name in _GROUPS]
    return (
        f"Of {total.total()} tests, {total['passed']} pass, {total['refused']} are refused, "
        f"{total['crashed']} crash and {total['wrong']} give a wrong result\n"
        f"(onnx {onnx.__version__}, ONNX Runtime {onnxruntime.__version__}).\n\n"
        "| Tests that pass | Operators, with their number of tests |\n"
        f"| --- | --- |\n{''.join(rows)}"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="run only tests with one of these in their name")
    parts = parser.parse_args().parts
    verdicts: dict[str, Counter[str]] = defaultdict(Counter)
    on_constants: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as folder:
        for case in cases():
            if any(part in case.name for part in parts or [""]) and case.counts():
                verdict, message = case.verdict(Path(folder))
                verdicts[case.operator][verdict] += 1
                if verdict != "passed":
                    print(verdict, case.name, message, flush=True)
                if (
                    verdict == "refused"
                    and case.on_constants().verdict(Path(folder))[0] == "passed"
                ):
                    on_constants[case.operator] += 1
    print(text := table(verdicts, on_constants))
    if not parts:
        PAGE.write_text(_TABLE.sub(lambda _: text, PAGE.read_text()))
    return int(any(counts["wrong"] or counts["crashed"] for counts in verdicts.values()))


if __name__ == "__main__":
    sys.exit(main())
