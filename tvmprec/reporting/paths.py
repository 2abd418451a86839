"""Where a report may be written. It imports no TVM."""

from pathlib import Path

from ..support.errors import Error
from ..support.files import PathLike, check_writable

PAGES = (".html", ".htm")


def check_report_path(path: PathLike, inputs: tuple[object, ...]) -> None:
    if Path(path).suffix.lower() not in (*PAGES, ".json"):
        raise Error(f"The report {str(path)!r} must be named NAME.html or NAME.json.")
    check_writable(path, inputs)
