"""What a library says about itself."""

import json
import os
import struct
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ..support.errors import Error
from .elf import INFO_SECTION, PLAN_SECTION, is_elf, read_section

FORMAT_VERSION = 1


@dataclass(frozen=True)
class TensorInfo:
    name: str
    dtype: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Layer:
    """One step of what the library runs."""

    name: str  # of its ONNX node
    op: str
    precision: str  # the type that its operands are stored in
    kernel: str  # the templates and instructions that run it
    nodes: list[str]  # all the ONNX nodes that it covers
    fused: list[str]  # the operator types that it absorbed
    reason: str | None  # why it is not at the precision that was asked for
    operations: int  # multiplications and additions in its convolution or matrix product
    schedule: str | None = None  # where its knobs came from, if it has any


@dataclass(frozen=True)
class Variant:
    """What a library takes, gives and runs for one set of shapes."""

    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    layers: list[Layer]


@dataclass(frozen=True)
class LibraryInfo:
    target: str
    features: list[str]
    precision: str
    prefix: str
    variants: list[Variant]
    weight_bytes: int
    arena_bytes: int

    @property
    def inputs(self) -> list[TensorInfo]:
        return self.variants[0].inputs

    @property
    def outputs(self) -> list[TensorInfo]:
        return self.variants[0].outputs

    @property
    def layers(self) -> list[Layer]:
        """Those of the first variant, and then any that only later ones have."""
        layers: dict[str, Layer] = {}
        for variant in self.variants:
            for layer in variant.layers:
                layers.setdefault(layer.name, layer)
        return list(layers.values())

    def to_json(self) -> str:
        """The first variant stands at the top level, where a library with only one has it."""
        fields = asdict(self)
        first, *others = fields.pop("variants")
        return json.dumps(
            {"format_version": FORMAT_VERSION, **fields, **first, "other_variants": others}
        )

    @classmethod
    def from_json(cls, text: bytes, name: str) -> "LibraryInfo":
        fields = json.loads(text)
        if (version := fields.pop("format_version")) > FORMAT_VERSION:
            raise Error(f"{name} has library format {version}. Upgrade tvmprec to load it.")
        first = {key: fields.pop(key) for key in ("inputs", "outputs", "layers")}
        variants = list(map(_variant, [first, *fields.pop("other_variants")]))
        return cls(**fields, variants=variants)


def _variant(fields: dict[str, Any]) -> Variant:
    inputs, outputs = (
        [TensorInfo(t["name"], t["dtype"], tuple(t["shape"])) for t in fields[side]]
        for side in ("inputs", "outputs")
    )
    return Variant(inputs, outputs, [Layer(**layer) for layer in fields["layers"]])


def read_info(path: str | os.PathLike[str]) -> LibraryInfo:
    if not is_elf(path):
        raise Error(f"{os.fspath(path)!r} is not a library. Make one with `tvmprec compile`.")
    name = repr(os.fspath(path))
    try:
        with Path(path).open("rb") as file:
            return LibraryInfo.from_json(read_section(file, INFO_SECTION).rstrip(b"\0"), name)
    except (OSError, LookupError, TypeError, ValueError, struct.error):
        raise Error(
            f"{name} is truncated, or is not a tvmprec library. Copy or compile it again."
        ) from None


def read_plan_json(path: str | os.PathLike[str]) -> bytes:
    """The plan that the library was compiled from."""
    read_info(path)
    try:
        with Path(path).open("rb") as file:
            return zlib.decompressobj().decompress(read_section(file, PLAN_SECTION))
    except (LookupError, ValueError, zlib.error):
        raise Error(f"The plan was stripped from {os.fspath(path)!r}. Compile it again.") from None
