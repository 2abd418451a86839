"""Names that do not collide."""

IN_LOOP = "#loop"  # in the names of the values of a loop that is not unrolled


def claim_name(wanted: str, taken: set[str], suffix: str = "'") -> str:
    """`wanted`, with `suffix` as often as makes it new. It is added to `taken`."""
    while wanted in taken:
        wanted += suffix
    taken.add(wanted)
    return wanted
