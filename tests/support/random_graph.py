"""Makes a seeded random graph of convolutions or of attention, with all sorts in between."""

import math
import random

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.support import graphs
from tvmprec import Dim

MOST_ELEMENTS = 200_000


class Varying(int):
    """An axis's size, with the one that it has when the inputs have their second sizes."""

    second = None


class RandomGraph:
    """Each step takes a tensor and gives another, or None if it does not apply.

    With `has_ranges`, shapes are inferred at two sizes, and a step that fits only one is dropped.
    """

    def __init__(self, seed, mask=-np.inf, has_ranges=False):
        self.mask, self.has_ranges = mask, has_ranges
        self.second_types, self.ranges, self.axis_names = {}, {}, {}
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.nodes, self.constants, self.inputs = [], [], []
        self.types, self.data, self.floats = {}, {}, []
        pick = self.pick
        steps = [self.activation, self.binary, self.binary, self.norm, self.softmax, self.reduce]
        steps += [self.concat, self.slice, self.gather, self.transpose, self.reshape, self.where]
        steps += [self.linear, self.product, self.branch, self.pad]
        if pick(True, False):
            side = pick(1, 5, 8, 14, 28)
            shape = [pick(1, 1, 2), pick(1, 3, 8, 20, 64), side, pick(side, side, 9)]
            steps += [self.conv] * 7 + [self.pool] * 2
            step = pick(self.conv, self.conv, self.pad)
            x = self.input(self.with_ranges(shape, 0, 2, 3))
            x = self.attempt(step, x) or x
        else:
            shape = [*pick([], [1], [1], [2]), pick(1, 7, 16, 50, 197), pick(8, 24, 64, 100, 192)]
            steps += [self.linear, self.attention, self.attention, self.norm] * 2
            x = self.input(self.with_ranges(shape, *range(len(shape) - 1)))
        for _ in range(self.random.randint(4, 12)):
            source = x if self.chance(0.85) else pick(*self.floats)
            result = self.attempt(pick(*steps), source)
            if result and math.prod(self.shape(result)) <= MOST_ELEMENTS:
                x = result
        self.last = self.op("Neg", x) if x in self.inputs else x

    def with_ranges(self, shape, *axes):
        for axis in axes if self.has_ranges else ():
            if self.chance(0.75) or (axis == axes[-1] and not self.ranges):
                # From 5, windows fit. A size of 1 would pass for an axis to broadcast along.
                low = 5 if axis > 1 else 1
                shape[axis] = size = Varying(max(shape[axis], low + 1))
                size.second = size + 2 + 4 * axis
                self.axis_names[size, size.second] = name = f"axis{axis}"
                high = size.second + self.pick(0, 1, 9)
                self.ranges[name] = Dim(low, high, self.pick(None, low, size, high))
        return shape

    def attempt(self, step, x):
        counts = len(self.nodes), len(self.floats)
        try:
            return step(x)
        except onnx.shape_inference.InferenceError:
            if not self.has_ranges:
                raise
            del self.nodes[counts[0] :], self.floats[counts[1] :]

    def named_shape(self, x):
        return [self.axis_names.get((n, getattr(n, "second", None)), n) for n in self.shape(x)]

    def model(self):
        extra = [x for x in self.floats if x not in self.inputs and self.chance(0.08)]
        outputs = list(dict.fromkeys([self.last, *extra]))
        ports = [
            [helper.make_value_info(x, self.types[x]) for x in xs] for xs in (self.inputs, outputs)
        ]
        if self.has_ranges:
            ports = [
                [helper.make_tensor_value_info(x, 1, self.named_shape(x)) for x in self.inputs],
                [helper.make_tensor_value_info(x, 1, None) for x in outputs],
            ]
        graph = helper.make_graph(self.nodes, "random", *ports, self.constants)
        return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)])

    def overrides(self):
        names = [node.name for node in self.nodes if node.output[0] in self.needed()]
        return {name: self.pick("fp32", "bf16") for name in names if self.chance(0.1)}

    def needed(self):
        needed = {self.last}
        for node in reversed(self.nodes):
            needed.update(node.input if node.output[0] in needed else ())
        return needed

    def pick(self, *options):
        return self.random.choice(options)

    def chance(self, probability):
        return self.random.random() < probability

    def shape(self, x):
        shape = []
        dims = (types[x].tensor_type.shape.dim for types in (self.types, self.second_types))
        for first, second in zip(*dims, strict=True):
            shape.append(first.dim_value if first == second else Varying(first.dim_value))
            if first != second:
                shape[-1].second = second.dim_value
        return shape

    def is_fixed(self, *sizes):
        return not any(isinstance(n, Varying) for n in sizes)

    def copied(self, sizes):
        """For the leading axes of a Reshape."""
        return [n if self.is_fixed(n) else 0 for n in sizes]

    def axis(self, x):
        rank = len(self.shape(x))
        return self.pick(rank - 1, self.random.randrange(rank))

    def input(self, shape):
        name = f"x{len(self.inputs)}"
        shape = [n if self.is_fixed(n) or (n, n.second) in self.axis_names else 1 for n in shape]
        self.types[name] = helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, shape)
        second = [getattr(n, "second", n) for n in shape]
        self.second_types[name] = helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, second)
        self.inputs.append(name)
        self.floats += [name] if shape else []
        return name

    def constant(self, value):
        array, name = np.asarray(value), f"c{len(self.constants)}"
        array = array.astype("float32") if array.dtype.kind == "f" else array
        self.data[name] = tensor = numpy_helper.from_array(array, name)
        self.types[name] = helper.make_tensor_type_proto(tensor.data_type, array.shape)
        self.second_types[name] = self.types[name]
        self.constants.append(tensor)
        return name

    def op(self, op, *operands, **attributes):
        name = f"t{len(self.nodes)}"
        inputs = [x if isinstance(x, str) else self.constant(x) for x in operands]
        node = helper.make_node(op, inputs, [name], f"{op}_{name}", **attributes)
        data = {x: self.data[x] for x in inputs if x in self.data}
        schema = onnx.defs.get_schema(op, 17)
        for types in (self.types, self.second_types):
            types |= onnx.shape_inference.infer_node_outputs(schema, node, types, data)
        self.nodes.append(node)
        if self.types[name].tensor_type.elem_type == onnx.TensorProto.FLOAT and self.shape(name):
            self.floats.append(name)
        return name

    def weights(self, *shape):
        return graphs.weights(*shape, seed=len(self.nodes))

    def partner(self, x):
        """Something that broadcasts against `x`."""
        shape = self.shape(x)

        def fits(other):
            pairs = zip(other[::-1], shape[::-1], strict=False)
            return all(a == b or 1 in (a, b) for a, b in pairs) and (
                math.prod(np.broadcast_shapes(other, shape)) <= MOST_ELEMENTS
            )

        earlier = [y for y in self.floats if fits(self.shape(y))]
        if earlier and self.chance(0.5):
            return self.pick(*earlier)
        shape = [self.pick(1, n) for n in shape[self.random.randint(0, len(shape)) :]]
        if self.chance(0.25):
            return self.input(shape)
        return self.constant(self.pick(self.numbers.normal(size=shape), np.full(shape, 0.75)))

    def conv(self, x):
        shape, pick = self.shape(x), self.pick
        if len(shape) not in (3, 4) or not self.is_fixed(shape[1]):
            return None
        channels, rank = shape[1], len(shape) - 2
        groups = pick(1, 1, 1, channels, math.gcd(channels, 4))
        filters = groups * pick(1, 1, 2, 5) if groups > 1 else pick(1, 7, 32, 64, channels)
        size, dilation = pick(1, 3, 3, 3, 5), pick(1, 1, 1, 2)
        reach = size // 2 * dilation
        pad = pick(0, reach, reach) if min(shape[2:]) > 2 * reach else reach
        operands = [self.weights(filters, channels // groups, *[size] * rank)]
        operands += [self.weights(filters)] * pick(0, 1)
        y = self.op(
            "Conv", x, *operands, group=groups, pads=[pad] * 2 * rank,
            strides=[pick(1, 1, 1, 2)] * rank, dilations=[dilation] * rank,
        )  # fmt: skip
        return pick(str, self.activation, self.binary)(y)

    def pool(self, x):
        shape, size = self.shape(x), self.pick(2, 3)
        if len(shape) not in (3, 4):
            return None
        if min(shape[2:]) < size or self.chance(0.2):
            return self.op(self.pick("GlobalAveragePool", "GlobalMaxPool"), x)
        rank = len(shape) - 2
        return self.op(
            self.pick("MaxPool", "AveragePool"), x, kernel_shape=[size] * rank,
            strides=[self.pick(1, 2)] * rank, pads=[self.pick(0, 1)] * 2 * rank,
        )  # fmt: skip

    def linear(self, x, width=None):
        depth = self.shape(x)[-1]
        width = width or self.pick(1, 10, 64, 130, depth, depth)
        y = self.op("MatMul", x, self.weights(depth, width))
        if self.chance(0.3):
            return y
        return self.op("Add", *self.random.sample([y, self.weights(width)], 2))

    def product(self, x):
        shape = self.shape(x)
        if len(shape) < 2 or math.prod(shape[:-1]) * shape[-2] > MOST_ELEMENTS:
            return None
        if self.chance(0.3):
            return self.op("MatMul", self.weights(shape[-2], self.pick(1, 9)).T, x)
        other = self.pick(x, *(y for y in self.floats if self.shape(y) == shape))
        return self.op("Div", self.op("MatMul", x, self.swapped(other, -1, -2)), float(shape[-1]))

    def swapped(self, x, first, second):
        order = list(range(len(self.shape(x))))
        order[first], order[second] = order[second], order[first]
        return self.op("Transpose", x, perm=order)

    def attention(self, x):
        *batch, _ = self.shape(x)
        if not 1 <= len(batch) <= 2 or math.prod(batch) > 400:
            return None
        heads, depth = self.pick(1, 2, 3), self.pick(1, 5, 16, 64)
        width, x = heads * depth, self.op("Tanh", x)
        if self.chance(0.4):
            packed, step = self.linear(x, 3 * width), self.pick(1, 1, 3)
            starts = range(3) if step == 3 else range(0, 3 * width, width)
            parts = [
                self.op("Slice", packed, [n], [n + step * width], [-1], [step]) for n in starts
            ]
        else:
            parts = [self.linear(x, width) for _ in range(3)]
        q, k, v = (
            self.swapped(self.op("Reshape", y, [*self.copied(batch), heads, depth]), -2, -3)
            for y in parts
        )
        if self.chance(0.4):
            axis = self.pick(-2, -3)
            k, v = (self.slice(y, axis, random.Random(len(batch) + depth)) for y in (k, v))
            if self.shape(k)[-3] not in (1, heads):
                return v
        q = self.slice(q, -2) if self.chance(0.2) else q
        v = k if self.chance(0.1) else v
        early = self.chance(0.5)
        q = self.op("Mul", q, depth**-0.5) if early else q
        scores = self.op("MatMul", q, self.swapped(k, -1, -2))
        scores = scores if early else self.op("Div", scores, depth**0.5)
        shape = self.shape(scores)
        if self.chance(0.3):
            scores = self.op("Where", np.tri(*shape[-2:], dtype=bool), scores, self.mask)
            self.floats.remove(scores)  # Any other reader would make NaN of it.
        elif self.chance(0.5):
            scores = self.op("Add", scores, self.input([self.pick(1, n) for n in shape[-3:]]))
        y = self.op("MatMul", self.op("Softmax", scores, axis=-1), v)
        y = self.swapped(y, -2, -3)
        return self.op("Reshape", y, [*self.copied(self.shape(y)[:-2]), -1])

    def activation(self, x):
        op = self.pick(
            "Relu",
            "Relu",
            "Clip",
            "Gelu",
            "Sigmoid",
            "Tanh",
            "HardSwish",
            "LeakyRelu",
            "Elu",
            "Sin",
        )
        if op == "Gelu":
            gate = self.op("Add", self.op("Erf", self.op("Div", x, 2**0.5)), 1.0)
            return self.op("Mul", self.op("Mul", x, gate), 0.5)
        return self.op(op, x, *([-0.5, 2.0] if op == "Clip" else []))

    def binary(self, x):
        op, other = self.pick("Add", "Add", "Sub", "Mul", "Max", "Min", "Div"), self.partner(x)
        if op == "Div":
            return self.op(op, x, self.op("Add", self.op("Abs", other), 1.0))
        return self.op(op, *self.random.sample([x, other], 2))

    def where(self, x):
        """Both sides meet where the condition turns, so rounding cannot cause a jump."""
        other = self.partner(x)
        condition = self.op(self.pick("Greater", "Less", "GreaterOrEqual"), x, other)
        y = self.op("Where", condition, x, other)
        return self.op("Where", condition, other, y) if self.chance(0.3) else y

    def branch(self, x):
        flag = self.op("Greater", self.input([]), 0.0)
        sides = [self.pick(str, self.activation, self.softmax, self.norm)(x) or x for _ in range(2)]
        return self.op("Where", flag, *sides)

    def norm(self, x):
        shape = self.shape(x)
        kind = self.pick("layer", "layer", "batch", "centre")
        if not self.is_fixed(shape[-1], *shape[1:2] * (kind == "batch")):
            return None
        if kind == "batch" and len(shape) > 1:
            numbers = self.numbers.uniform(0.5, 1.5, (4, shape[1])) * [
                [self.pick(1, -1)],
                [1],
                [1],
                [1],
            ]
            return self.op("BatchNormalization", x, *numbers)
        if kind == "centre":
            mean = self.op("ReduceMean", x, axes=[-1])
            return self.op("Sub", x, self.op("Mul", mean, self.pick(np.full(shape[-1], 0.5), 0.5)))
        scale, bias = self.numbers.uniform(0.5, 1.5, (2, shape[-1]))
        # The large epsilon keeps a nearly flat row from amplifying its rounding.
        return self.op("LayerNormalization", x, scale, bias, epsilon=0.25)

    def softmax(self, x):
        return self.op(self.pick("Softmax", "Softmax", "LogSoftmax"), x, axis=self.axis(x))

    def reduce(self, x):
        keep = len(self.shape(x)) == 1 or self.chance(0.8)
        op = self.pick("ReduceMean", "ReduceMax", "ReduceMin")
        y = self.op(op, x, axes=[self.axis(x)], keepdims=int(keep))
        return self.op(self.pick("Sub", "Add"), x, y) if keep and self.chance(0.6) else y

    def concat(self, x):
        alike = [y for y in self.floats if self.shape(y) == self.shape(x)]
        others = [self.pick(x, *alike) for _ in range(self.pick(1, 2))]
        return self.op("Concat", x, *others, axis=self.axis(x))

    def slice(self, x, axis=None, source=None):
        axis, source = self.axis(x) if axis is None else axis, source or self.random
        extent, step = self.shape(x)[axis], source.choice([1, 1, 2, -1, -2])
        start = source.choice([0, source.randrange(extent)])
        stop = source.choice([extent, source.randint(start + 1, extent)])
        if not self.is_fixed(extent):  # It may not come out empty.
            start, stop = (0, 999 if stop == extent else stop) if step > 0 else (-1, -999)
            return self.op("Slice", x, [start], [stop], [axis], [step])
        start, stop = (start, stop) if step > 0 else (stop - 1, start - 1 - extent)
        return self.op("Slice", x, [start], [stop], [axis], [step])

    def gather(self, x):
        axis, rank = self.random.randrange(len(self.shape(x))), len(self.shape(x))
        extent, size = self.shape(x)[axis], self.pick(() if rank > 1 else 1, 1, 9)
        extent = extent if self.is_fixed(extent) else 1
        indices = self.numbers.integers(-extent, extent, size)
        return self.op("Gather", x, indices, axis=self.pick(axis, axis - rank))

    def pad(self, x):
        shape, mode = self.shape(x), self.pick("constant", "reflect", "edge")
        pads = [self.pick(0, 1) if at > 1 and n > 1 else 0 for at, n in enumerate(shape)]
        value = [self.pick(0.0, 0.5)] if mode == "constant" else []
        return self.op("Pad", x, pads * 2, *value, mode=mode)

    def transpose(self, x):
        rank = len(self.shape(x))
        return self.op("Transpose", x, perm=self.random.sample(range(rank), rank))

    def reshape(self, x):
        shape, at = self.shape(x), self.random.randrange(len(self.shape(x)))
        if len(shape) < 4 and self.chance(0.5):
            factor = math.gcd(shape[at], self.pick(1, 2, 4)) if self.is_fixed(shape[at]) else 1
            if not self.is_fixed(*shape[at + 1 :]):
                return None
            return self.op("Reshape", x, [*self.copied(shape[:at]), factor, -1, *shape[at + 1 :]])
        if not self.is_fixed(*shape[at + 2 :]):
            return None
        return self.op("Reshape", x, [*self.copied(shape[:at]), -1, *shape[at + 2 :]])
