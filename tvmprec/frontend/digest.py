"""Tells models apart by what they compute, whatever their input shapes and metadata."""

import hashlib
from collections.abc import Iterable, Iterator

import onnx
from onnx.external_data_helper import uses_external_data

from ..support.digests import SHORT_DIGEST
from .nesting import Body, graphs_in, subgraphs_of
from .node import ONNX_DOMAINS
from .weights import stored_bytes

Part = bytes | memoryview


def digest_of(model: onnx.ModelProto) -> str:
    """Some stored files hold only the first half, so what goes into that must never change."""
    return _hashed(_nodes_and_weights(model.graph)) + _hashed(_everything_else(model))


def _hashed(parts: Iterable[Part]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:SHORT_DIGEST]


def _text(*values: object) -> bytes:
    return repr(values).encode()


def _nodes(body: Body) -> Iterator[Part]:
    for node in body.node:
        yield _text(node.op_type, node.name, [*node.input], [*node.output])
        yield from (attribute.SerializeToString() for attribute in node.attribute)


def _nodes_and_weights(graph: onnx.GraphProto) -> Iterator[Part]:
    yield from _nodes(graph)
    yield from map(stored_bytes, sorted(graph.initializer, key=lambda tensor: tensor.name))


def _everything_else(model: onnx.ModelProto) -> Iterator[Part]:
    used = {_domain(node.domain) for body in graphs_in(model) for node in body.node}

    def opsets(owner: onnx.ModelProto | onnx.FunctionProto) -> bytes:
        """Tools add imports that no node uses."""
        pairs = {(_domain(opset.domain), opset.version) for opset in owner.opset_import}
        return _text(*sorted((pair for pair in pairs if pair[0] in used), key=repr))

    yield opsets(model)
    yield from _domains_and_tensors(model.graph, is_main=True)
    for function in sorted(model.functions, key=lambda f: repr((f.domain, f.name, f.overload))):
        yield _text(function.domain, function.name, function.overload)
        yield _text([*function.input], [*function.output], [*function.attribute])
        yield opsets(function)
        yield from (default.SerializeToString() for default in function.attribute_proto)
        yield from _nodes(function)
        yield from _domains_and_tensors(function)


def _domains_and_tensors(body: Body, is_main: bool = False) -> Iterator[Part]:
    yield _text(*((_domain(node.domain), node.overload) for node in body.node))
    if isinstance(body, onnx.GraphProto):
        for tensor in sorted(body.initializer, key=lambda tensor: tensor.name):
            yield _text(tensor.name, [*tensor.dims], tensor.data_type)
            if uses_external_data(tensor) and not is_main:  # Its node holds only where it is.
                yield stored_bytes(tensor)
        for sparse in body.sparse_initializer:
            yield _text(sparse.values.name, [*sparse.dims], sparse.values.data_type)
            yield from map(stored_bytes, (sparse.values, sparse.indices))
    for inner in (graph for node in body.node for graph in subgraphs_of(node)):
        yield from _domains_and_tensors(inner)


def _domain(name: str) -> str:
    return "" if name in ONNX_DOMAINS else name
