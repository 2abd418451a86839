"""The converters from ONNX operators to Relax, one family to a file."""

# Importing a family registers its converters.
from . import (  # noqa: F401
    attention,
    blocks,
    einsum,
    elementwise,
    fused,
    fused_attention,
    group_query_attention,
    index,
    integer,
    linear,
    pool,
    qlinear,
    random,
    recurrent,
    reduce,
    regions,
    resize,
    sample,
    select,
    shape,
    signal,
    slicing,
    unique,
)
