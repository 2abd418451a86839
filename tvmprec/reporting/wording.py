"""What the terminal and the page both say of a comparison. It imports no TVM."""

from collections.abc import Mapping, Sequence


def share_text(share: float, group: int) -> str:
    return f"{'~' * (group > 1)}{share:.1%}"


def clipped_text(fraction: float | None) -> str:
    """A few values in a million can matter, so they do not show as none."""
    return (
        ""
        if fraction is None
        else f"{100 * fraction:.2g}%"
        if fraction < 0.1
        else f"{fraction:.0%}"
    )


def out_of_range_text(tensors: Sequence[str], clipped: Mapping[str, float]) -> str:
    first, *rest = tensors
    others = f", and some of {len(rest)} later tensor{'s' * (len(rest) > 1)}" if rest else ""
    return (
        "The cause is data outside the calibrated range: int8 clips "
        f"{clipped_text(clipped[first])} of {first!r}{others}. Check that these samples are "
        "prepared as the calibration data was, or calibrate again with some like them."
    )
