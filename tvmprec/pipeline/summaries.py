"""What a compile made, layer by layer."""

from collections import defaultdict

from ..export.program import Routine
from ..ir.graph import Graph, dtype_of
from ..ir.provenance import Origin
from ..precision.layers import Layers
from ..precision.plan import LayerPlan, Plan
from ..runtime.info import Layer


def describe_layers(layers: Layers, plan: Plan, routine: Routine) -> list[Layer]:
    """The layers that run, in order. One that needs no kernel is absorbed by a neighbour."""
    calls = defaultdict(list)
    for call in routine.calls:
        if call.layer is not None and call.stage is not None:
            calls[call.layer].append(call)
    origins = layers.graph.origins
    covered = _covered_nodes(layers.graph, _hosts(layers, set(calls)))
    described = []
    for name, own in calls.items():
        nodes, planned = covered[name], plan.layers.get(name, LayerPlan("fp32"))
        described.append(
            Layer(
                name=name,
                op=origins[name].op if name in origins else "",
                precision=_stored_type(layers, name) or planned.precision,
                kernel=" + ".join(dict.fromkeys(call.label for call in own)),
                nodes=[node.name for node in nodes],
                fused=[node.op for node in nodes if node.name != name],
                reason=planned.reason,
                operations=sum(call.operations for call in own),
                schedule=next((call.schedule for call in own if call.schedule), None),
            )
        )
    return described


def _stored_type(layers: Layers, name: str) -> str | None:
    """For a layer that reads no float32 at all."""
    graph, members = layers.graph, dict.fromkeys(layers[name].members)
    dtypes = [dtype_of(x) for var in members for x in graph.operands(var) if x not in members]
    return None if "float32" in dtypes else next(iter(dtypes), "int64")


def _hosts(layers: Layers, running: set[str]) -> dict[str, str]:
    graph, hosts = layers.graph, {name: name for name in running}
    for name, layer in layers.items():
        producers = [layers.producer(x) for var in layer.members for x in graph.operands(var)]
        if host := next((hosts[other] for other in producers if other in hosts), None):
            hosts.setdefault(name, host)
    for name, layer in reversed(layers.items()):
        readers = [graph.layer(user) for var in layer.members for user in graph.users[var]]
        if host := next((hosts[other] for other in readers if other in hosts), None):
            hosts.setdefault(name, host)
    return hosts


def _covered_nodes(graph: Graph, hosts: dict[str, str]) -> dict[str, list[Origin]]:
    """A node whose parts run in several layers counts towards the one that it names."""
    owners = {graph.origin(var).name: layer for var, layer in graph.layers.items()}
    covered = defaultdict(list)
    for name, node in graph.origins.items():
        if host := hosts.get(name) or hosts.get(owners.get(name, "")):
            covered[host].append(node)
    return covered
