"""Where the public functions write: checked before the work, and written after it."""

import os
import re
import shutil
from pathlib import Path

from ..precision.plan import Plan
from ..reporting.paths import check_report_path
from ..support.errors import Error
from ..support.files import PathLike, check_writable, replacing


class Destinations:
    """The files that one compile writes. Making this checks them."""

    def __init__(
        self,
        output: PathLike,
        report: PathLike | None,
        plan: PathLike | None,
        dump_ir: PathLike | None,
        model: object,
        inputs: tuple[object, ...],
    ) -> None:
        if not isinstance(output, str | os.PathLike):
            raise Error(f"The output is {output!r}. Give the path of a file, such as model.so.")
        self.library, self._report, self._plan = Path(output), report, plan
        inputs = (model, *inputs)
        check_writable(self.library, inputs)
        if self.library.suffix in (".h", ".onnx"):
            raise Error(f"The output {str(output)!r} is the library. Name it NAME.so.")
        self.header = self.library.with_suffix(".h")
        check_writable(self.header, inputs)
        if report is not None:
            check_report_path(report, (*inputs, self.library))
        if plan is not None:
            check_writable(plan, (*inputs, self.library, self.header, report))

    def report_in(self, scratch: PathLike) -> Path:
        """Where the report waits until the library is written."""
        return Path(scratch, f"report{Path(self._report or '').suffix}")

    def write(self, built: Path, header: str, plan: Plan, scratch: PathLike) -> None:
        with replacing(self.library) as library_draft, replacing(self.header) as header_draft:
            shutil.copy(built, library_draft)
            header_draft.write_text(header)
        if self._report is not None:
            with replacing(self._report) as draft:
                shutil.copyfile(self.report_in(scratch), draft)
        if self._plan is not None:
            plan.save(self._plan)


def check_prefix(prefix: str) -> None:
    if not isinstance(prefix, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", prefix):
        raise Error(f"The prefix {prefix!r} is not a C name. Use letters, digits and underscores.")


def check_report(report: PathLike | None, model: object, inputs: tuple[object, ...]) -> None:
    if report is not None:
        check_report_path(report, (model, *inputs))
