"""Names that do not collide."""


def claim_name(wanted: str, taken: set[str]) -> str:
    """`wanted`, with as many primes as make it new. It is added to `taken`."""
    while wanted in taken:
        wanted += "'"
    taken.add(wanted)
    return wanted
