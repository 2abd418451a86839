"""How int8 is done. The defaults were chosen by measurement; see docs/precision.md."""

from dataclasses import dataclass

from ..support.errors import Error, quoted

CHOICES = {
    "ranges": ("cautious", "mse", "minmax", "percentile", "entropy"),
    "activations": ("uint8", "int8", "auto"),
    "weights": ("per-channel", "per-tensor"),
}


@dataclass(frozen=True, kw_only=True)
class Quantization:
    ranges: str = "cautious"
    percentile: float = 99.999
    # uint8 fits the range as it is, int8 is symmetric, and auto is int8 where values are negative.
    activations: str = "uint8"
    weights: str = "per-channel"
    # Also quantize pooling, sums and concatenation where no neighbour calls for it.
    full: bool = False
    bias_correction: bool = True
    equalization: bool = True
    row_scales: bool = True
    fallback: bool = True

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if getattr(self, name) not in choices:
                raise Error(
                    f"{name}={getattr(self, name)!r} is unknown. Choose from {quoted(choices)}."
                )
        for name in ("full", "bias_correction", "equalization", "row_scales", "fallback"):
            if not isinstance(getattr(self, name), bool):
                raise Error(f"{name}={getattr(self, name)!r} must be True or False.")
        if not isinstance(self.percentile, int | float) or not 50 < self.percentile <= 100:
            raise Error(f"The percentile is {self.percentile!r}. Choose one above 50, up to 100.")
