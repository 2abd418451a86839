"""Writes the module after each pass, for `--dump-ir`."""

import itertools
import os
from pathlib import Path

import tvm
from tvm import ir, relax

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
    for name, func in module.functions_items():
        if isinstance(func, relax.Function):
            bare[name] = _printable(Graph(func), bare)
    rows = [
        f"# {var.name!r}: {graph.origin(var.name).name!r}, {graph.layer(var)!r}"
        for var in graph.values
    ]
    return "\n".join([bare.script(), "", "# variable: node, layer", *rows, ""])


def _printable(graph: Graph, module: tvm.IRModule) -> relax.Function:
    """TVM cannot print a function that is an attribute, so each moves to `module`, under a name."""
    bindings = []
    for var, value in graph.values.items():
        if isinstance(value, ir.Call) and isinstance(value.attrs, ir.DictAttrs):
            attributes = dict(value.attrs.items())
            for key, inner in attributes.items():
                if isinstance(inner, ir.BaseFunc):
                    attributes[key] = name = f"{key}{len(module.functions)}"
                    module[name] = inner
            value = ir.Call(value.op, value.args, attributes, value.ty_args, None, value.ty)
        bindings.append(relax.VarBinding(var, value))
    body = relax.SeqExpr([relax.DataflowBlock(bindings)], graph.func.body.body)
    return relax.Function(graph.params, body, graph.func.ret_ty)
