"""Which operations share a kernel."""

import heapq
from collections.abc import Callable

from . import kinds
from .graph import Graph, Var, dtype_of, is_constant, shape_of

MayFuse = Callable[[Var, Var], bool]

# Bounds a kernel's code size and the time that it takes to build.
_MOST_OPERATIONS = 24


def find_groups(graph: Graph, may_fuse: MayFuse) -> list[list[Var]]:
    """Partition the operations, in an order that runs. Only a group's last value leaves it.

    `may_fuse(producer, user)` can forbid an edge.
    """
    return _Grouper(graph, may_fuse).groups()


class _Grouper:
    def __init__(self, graph: Graph, may_fuse: MayFuse) -> None:
        self.graph, self.may_fuse = graph, may_fuse
        self.order = list(graph.values)
        self.position = {var: at for at, var in enumerate(self.order)}
        self.free = set(graph.values)

    def groups(self) -> list[list[Var]]:
        groups = []
        # Backwards, so that of two convolutions that meet in a sum, the later one takes it.
        for grow, anchors in ((self._around_anchor, True), (self._towards_inputs, False)):
            for var in reversed(self.order):
                if var in self.free and kinds.is_anchor(self.graph, var) == anchors:
                    groups.append(sorted(grow(var), key=self.position.__getitem__))
                    self.free -= set(groups[-1])
        return sorted(groups, key=lambda group: self.position[group[-1]])

    def _stays_inside(self, var: Var, members: set[Var]) -> bool:
        return var not in self.graph.outputs and set(self.graph.users[var]) <= members

    def _around_anchor(self, anchor: Var) -> set[Var]:
        graph = self.graph
        if not kinds.takes_epilogue(graph, anchor):
            return {anchor}
        members = set(self._epilogue(anchor))
        waiting = list(members)
        while waiting:
            user = waiting.pop()
            for var in graph.operands(user):
                if (
                    var in self.free
                    and var not in members
                    and self._stays_inside(var, members)
                    and self._is_cheap_side(var, user, anchor)
                ):
                    members.add(var)
                    waiting += [] if kinds.is_widening(graph, var) else [var]
        return members

    def _is_cheap_side(self, var: Var, user: Var, anchor: Var) -> bool:
        """Conversions that the precision passes put ahead of a kernel's operands."""
        graph = self.graph
        if kinds.is_widening(graph, var):
            # The operand's stored type picks the instruction, so it must be the weights' too.
            is_operand = kinds.has_weights(graph, anchor) and var in graph.operands(anchor)
            return not is_operand or kinds.is_widening(graph, graph.operands(anchor)[1])
        same_layer = graph.layer(var) is not None and graph.layer(var) == graph.layer(anchor)
        is_scaling = graph.op(var) == "multiply" and is_constant(graph.operands(var)[1])
        return same_layer and is_scaling and user != anchor and dtype_of(var) == "float32"

    def _epilogue(self, anchor: Var) -> list[Var]:
        """The longest run of elementwise operations from which only the last value escapes."""
        graph, chain, closed = self.graph, [anchor], 1
        waiting = sorted(self.position[user] for user in graph.users[anchor])
        while (
            waiting and len(chain) < _MOST_OPERATIONS and not kinds.is_narrowing(graph, chain[-1])
        ):
            var = self.order[heapq.heappop(waiting)]
            if var in chain:
                continue
            if not self._extends(var, chain):
                break
            chain.append(var)
            if dtype_of(var) != "bool" and all(
                self._stays_inside(v, set(chain)) for v in chain[:-1]
            ):
                closed = len(chain)
            for user in graph.users[var]:
                heapq.heappush(waiting, self.position[user])
        return chain[:closed]

    def _extends(self, var: Var, chain: list[Var]) -> bool:
        if var not in self.free or not kinds.is_vectorized(self.graph, var):
            return False
        outside = [operand for operand in self.graph.operands(var) if operand not in chain]
        return (
            shape_of(var) == shape_of(chain[0])
            and not kinds.is_anchor(self.graph, var)
            and all(self.may_fuse(v, var) for v in self.graph.operands(var) if v in chain)
            and all(dtype_of(operand) != "bool" for operand in outside)
        )

    def _towards_inputs(self, last: Var) -> set[Var]:
        """Take in producers, up to one that is not injective."""
        graph, members = self.graph, {last}
        if graph.op(last) == "reshape":
            return members  # A view costs nothing, and would make its producer's indices harder.
        heavy = graph.op(last) not in kinds.INJECTIVE
        waiting = [-self.position[last]]
        while waiting and len(members) < _MOST_OPERATIONS:
            var = self.order[-heapq.heappop(waiting)]
            if var != last:
                is_heavy = graph.op(var) not in kinds.INJECTIVE
                if var in members or (heavy and is_heavy) or not self._feeds_only(var, members):
                    continue
                members.add(var)
                heavy = heavy or is_heavy
            for operand in graph.operands(var):
                if operand in self.free and not is_constant(operand):
                    heapq.heappush(waiting, -self.position[operand])
        return members

    def _feeds_only(self, var: Var, members: set[Var]) -> bool:
        users = self.graph.users[var]
        return self._stays_inside(var, members) and all(self.may_fuse(var, user) for user in users)
