"""Compares the digests by which plans, statistics and checkpoints name their model."""

SHORT_DIGEST = 16


def same_model(first: object, second: object) -> bool:
    """Older files hold only a digest's start, which covers the main graph's nodes and weights."""
    shorter, longer = sorted((str(first), str(second)), key=len)
    return shorter in (longer, longer[:SHORT_DIGEST])
