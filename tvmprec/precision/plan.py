"""The precision plan: what was decided, as plain data in ONNX's names."""

from dataclasses import dataclass, field

# The type that activations are stored in.
STORAGE = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "int8": "uint8"}

Range = tuple[float, float]


@dataclass(frozen=True)
class LayerPlan:
    precision: str
    reason: str | None = None  # why it is not the precision that was asked for


@dataclass
class Plan:
    precision: str
    layers: dict[str, LayerPlan]
    ranges: dict[str, Range] = field(default_factory=dict)
