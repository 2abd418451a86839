"""What a report may be named. It imports no TVM."""

from pathlib import Path

from ..support.errors import Error
from ..support.files import PathLike

PAGES = (".html", ".htm")


def check_report_name(path: PathLike) -> None:
    if Path(path).suffix.lower() not in (*PAGES, ".json"):
        raise Error(f"The report {str(path)!r} must be named NAME.html or NAME.json.")
