"""Which operations share a kernel."""

import heapq
from collections.abc import Callable

from . import kinds
from .attention import layout_of
from .extents import is_fixed
from .graph import Graph, Var, dtype_of, is_constant, shape_of

MayFuse = Callable[[Var, Var], bool]

# Bounds a kernel's code size and the time that it takes to build.
_MOST_OPERATIONS = 32


def find_groups(graph: Graph, may_fuse: MayFuse) -> list[list[Var]]:
    """Partition the operations, in an order that runs.

    `may_fuse(producer, user)` can forbid an edge. Only a group's last value leaves it, unless the
    group works row by row.
    """
    return _Grouper(graph, may_fuse).groups()


class _Grouper:
    def __init__(self, graph: Graph, may_fuse: MayFuse) -> None:
        self.graph, self.may_fuse = graph, may_fuse
        self.order, self.position = list(graph.values), graph.position
        self.free = set(graph.values)
        self.found: list[tuple[int, list[Var]]] = []

    def groups(self) -> list[list[Var]]:
        graph = self.graph
        for var in self.order:
            if graph.op(var) in kinds.ATTENTIONS:
                self._claim({var, *layout_of(graph, var, self._may_join).members})
        # Backwards, so that of two convolutions that meet in a sum, the later one takes it.
        for var in reversed(self.order):
            if var in self.free and kinds.is_anchor(graph, var):
                self._claim(self._around_anchor(var))
        for var in self.order:
            if var in self.free and kinds.is_row_reduction(graph, var):
                self._claim(self._along_rows(var), self.position[var])
        for var in reversed(self.order):
            if var in self.free:
                self._claim(self._towards_inputs(var))
        return [group for _, group in sorted(self.found, key=lambda pair: pair[0])]

    def _claim(self, members: set[Var], position: int | None = None) -> None:
        group = sorted(members, key=self.position.__getitem__)
        self.found.append((self.position[group[-1]] if position is None else position, group))
        self.free -= members

    def _may_join(self, producer: Var, user: Var) -> bool:
        return {producer, user} <= self.free and self.may_fuse(producer, user)

    def _stays_inside(self, var: Var, members: set[Var]) -> bool:
        return var not in self.graph.returned and set(self.graph.users[var]) <= members

    def _feeds_only(self, var: Var, members: set[Var]) -> bool:
        users = self.graph.users[var]
        return self._stays_inside(var, members) and all(self.may_fuse(var, user) for user in users)

    def _around_anchor(self, anchor: Var) -> set[Var]:
        if not kinds.takes_epilogue(self.graph, anchor):
            return {anchor}
        return self._with_feeders(
            set(self._epilogue(anchor)), lambda var, user: self._is_conversion(var, user, anchor)
        )

    def _with_feeders(self, members: set[Var], accepts: Callable[[Var, Var], bool]) -> set[Var]:
        """Adds the operations that only this group reads, as far back as a widening."""
        waiting = sorted(members, key=self.position.__getitem__)
        while waiting:
            user = waiting.pop()
            for var in self.graph.operands(user):
                is_private = (
                    var in self.free and var not in members and self._stays_inside(var, members)
                )
                if is_private and accepts(var, user):
                    members.add(var)
                    waiting += [] if kinds.is_widening(self.graph, var) else [var]
        return members

    def _is_conversion(self, var: Var, user: Var, anchor: Var) -> bool:
        """What the precision passes put ahead of a kernel's operands."""
        graph = self.graph
        if kinds.is_widening(graph, var):
            if not kinds.has_weights(graph, anchor) or var not in graph.operands(anchor):
                return True
            # One instruction reads both as they are stored, so their types must go together.
            weights = graph.operands(anchor)[1]
            own, other = (dtype_of(kinds.stored(graph, x)) for x in (var, weights))
            return own == other or (own == "uint8" and graph.op(weights) == "quantized_weight")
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
        graph = self.graph
        return (
            kinds.is_vectorized(graph, var)
            and not kinds.is_anchor(graph, var)
            and shape_of(var) == shape_of(chain[0])
            and all(self._may_join(v, var) for v in graph.operands(var) if v in chain)
        )

    def _along_rows(self, first: Var) -> set[Var]:
        """A reduction, and all that follows row by row and needs nothing that comes later."""
        graph, members, source = self.graph, {first}, self.graph.operands(first)[0]
        shape = shape_of(source)
        siblings = [
            x
            for x in graph.users[source]
            if kinds.is_row_reduction(graph, x) and graph.layer(x) == graph.layer(first) is not None
        ]
        waiting = sorted(self.position[user] for user in [*graph.users[first], *siblings])

        def is_at_hand(operand: Var, user: Var) -> bool:
            if operand in members:
                return self.may_fuse(operand, user) and not kinds.is_narrowing(graph, operand)
            return self.position.get(operand, -1) < self.position[first]

        while waiting and len(members) < _MOST_OPERATIONS:
            var = self.order[heapq.heappop(waiting)]
            fits = var in self.free and var not in members and kinds.fits_rows(graph, var, shape)
            if fits and all(is_at_hand(operand, var) for operand in graph.operands(var)):
                members.add(var)
                for user in graph.users[var]:
                    heapq.heappush(waiting, self.position[user])

        def feeds(var: Var, user: Var) -> bool:
            fits = kinds.fits_rows(graph, var, shape) and not kinds.is_narrowing(graph, var)
            return fits and len(members) < 2 * _MOST_OPERATIONS and self.may_fuse(var, user)

        return self._with_feeders(members, feeds)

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
                # Indices that pass through it would need a division at run time.
                if graph.op(var) == "reshape" and not is_fixed(
                    *shape_of(var), *shape_of(graph.operands(var)[0])
                ):
                    continue
                if var in members or (heavy and is_heavy) or not self._feeds_only(var, members):
                    continue
                members.add(var)
                heavy = heavy or is_heavy
            for operand in graph.operands(var):
                if operand in self.free:
                    heapq.heappush(waiting, -self.position[operand])
        return members
