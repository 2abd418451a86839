"""Writes the module after each pass, for `--dump-ir`."""

import itertools
import os
from pathlib import Path

import tvm
from tvm import relax

from ..support.errors import Error
from ..support.files import PathLike, check_writable, replacing
from .graph import Graph


class Dump:
    """A watcher of passes. Its files are numbered in the order that the passes ran."""

    def __init__(self, folder: PathLike) -> None:
        if not isinstance(folder, str | os.PathLike):
            raise Error(f"`dump_ir` is {folder!r}. Give the path of a folder.")
        self._folder, self._numbers = Path(folder), itertools.count()
        check_writable(self._folder / "000-Import.txt")

    def __call__(self, name: str, module: tvm.IRModule) -> None:
        with replacing(self._folder / f"{next(self._numbers):03}-{name}.txt") as draft:
            draft.write_text(module_text(module), "utf-8")


def module_text(module: tvm.IRModule) -> str:
    """TVMScript without the weights, and a table of where the variables of `main` came from."""
    graph, bare = Graph(module["main"]), module.clone()
    main = graph.func
    bare["main"] = relax.Function(main.params, main.body, main.ret_ty)
    rows = [
        f"# {var.name!r}: {graph.origin(var.name).name!r}, {graph.layer(var)!r}"
        for var in graph.values
    ]
    return "\n".join([bare.script(), "", "# variable: node, layer", *rows, ""])
