"""Tunes the benchmark models on this machine, and puts the winners in tuning_logs/."""

from pathlib import Path

import tvmprec
from tvmprec.support.files import replacing
from tvmprec.tuning.records import KEPT, Record, read_records

from .workloads import parser, prepare, print_heads, print_row

_SHIPPED = Path(__file__).parent.parent / "tuning_logs"


def ship(log: Path) -> None:
    """Only each workload's latest winner. Other machines and workloads keep theirs."""
    shipped = _SHIPPED / log.name
    records = [*(read_records(shipped) if shipped.exists() else []), *read_records(log)]
    latest: dict[tuple[str, int, str], Record] = {
        (x.device, x.threads, x.workload): x
        for x in sorted(records, key=lambda x: x.time)
        if x.kind == KEPT
    }
    with replacing(shipped) as draft:
        draft.write_bytes(
            b"".join(latest[key].to_line() for key in sorted(latest) if latest[key].ratio < 1)
        )


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--precisions", nargs="+", default=["fp32", "bf16", "int8"])
    options.add_argument("--minutes", type=float, default=5, help="for each model and precision")
    options.add_argument("--logs", type=Path, default=Path("build/logs"), help="to resume from")
    arguments = options.parse_args()
    print_heads("Model", "Precision", "Trials", "Before, ms", "After, ms", "Speed-up")
    for workload in prepare(arguments):
        for precision in arguments.precisions:
            given = workload.options(precision) | {"threads": arguments.threads}
            if given["calibration"]:  # Ranges do not change a kernel's speed.
                given["calibration"] = given["calibration"][:2]
            x = tvmprec.tune(workload.model, arguments.logs, arguments.minutes, **given)
            ship(x.log)
            times = f"{x.before * 1e3:.2f}", f"{x.after * 1e3:.2f}", f"{x.before / x.after:.3f}"
            print_row(workload.name, precision, x.trials, *times)


if __name__ == "__main__":
    main()
