"""Small decoders as exporters write them, and ONNX Runtime with its outputs fed back."""

import itertools

import numpy as np
import onnxruntime
from onnx import helper

import tvmprec
from tests.support import graphs
from tests.support.graphs import weights

WORDS, WIDTH, HEADS, GROUPS, DEPTH = 75, 96, 6, 2, 16
STATE = {"past.*": "present.*"}

_MASK = """
    total = Shape<start=1>(mask) count = Shape<start=1>(ids) before = Sub(total, count)
    t = Squeeze(total) b = Squeeze(before) columns = Range(i0, t, i1) rows = Range(b, t, i1)
    down = Unsqueeze(rows, last) causal = LessOrEqual(columns, down) kept = Cast<to=9>(mask)
    wide = Unsqueeze(kept, middle) allowed = And(causal, wide)
    cos = Gather(cosines, rows) sin = Gather(sines, rows)"""
_HEADS = """{0}m@ = MatMul(n@, w{0}@) {0}r@ = Reshape({0}m@, heads)
    {0}@ = Transpose<perm=[0,2,1,3]>({0}r@)"""
_ROTATED = """{0}1@ = Slice({0}@, zero, half, last) {0}2@ = Slice({0}@, half, end, last)
    {0}n@ = Neg({0}2@) {0}t@ = Concat<axis=-1>({0}n@, {0}1@) {0}c@ = Mul({0}@, cos)
    {0}s@ = Mul({0}t@, sin) {0}o@ = Add({0}c@, {0}s@)"""
_REPEATED = """{0}u@ = Unsqueeze(present.@.{0}, two) {0}e@ = Expand({0}u@, copies)
    {0}a@ = Reshape({0}e@, all_heads)"""
_APPENDED = """present.@.k = Concat<axis=-2>(past.@.k, ko@)
    present.@.v = Concat<axis=-2>(past.@.v, v@)"""
_ATTENTION = {
    "llama": """qh@ = Mul(qo@, f05) kh@ = Mul(kk@, f05) raw@ = MatMul(qh@, kh@)
        bias@ = Where(allowed, f0, minus_infinity) masked@ = Add(raw@, bias@)
        soft@ = Softmax(masked@)
        empty@ = IsNaN(soft@) p@ = Where(empty@, f0, soft@) mixed@ = MatMul(p@, va@)""",
    "gpt2": """raw@ = MatMul(qo@, kk@) scaled@ = Div(raw@, f4)
        masked@ = Where(allowed, scaled@, lowest) p@ = Softmax(masked@) mixed@ = MatMul(p@, va@)""",
    # No kernel appends in place under such a weighting.
    "capped": """raw@ = MatMul(qo@, kk@) scaled@ = Div(raw@, f4) capped@ = Tanh(scaled@)
        masked@ = Where(allowed, capped@, lowest) p@ = Softmax(masked@) mixed@ = MatMul(p@, va@)""",
    "operator": """shape@ = Concat<axis=0>(count, total) grown@ = Expand(allowed, shape@)
        mixed@, present.@.k, present.@.v = Attention(qo@, ko@, v@, grown@, past.@.k, past.@.v)""",
}
_REST = """merged@ = Transpose<perm=[0,2,1,3]>(mixed@) flat@ = Reshape(merged@, tokens)
    out@ = MatMul(flat@, wo@) first@ = Add(out@, x@) up@ = MatMul(first@, wu@) gate@ = Sigmoid(up@)
    active@ = Mul(up@, gate@) down@ = MatMul(active@, wd@)"""


def _with_ports(body, layers, constants, opset=17, depth=DEPTH):
    names = [f"{at}.{side}" for at in range(layers) for side in "kv"]
    past = ", ".join(f'float[batch,{GROUPS},before,{depth}] "past.{x}"' for x in names)
    present = ", ".join(f'float[batch,{GROUPS},total,{depth}] "present.{x}"' for x in names)
    for name in names:
        body = body.replace(f"past.{name}", f'"past.{name}"')
        body = body.replace(f"present.{name}", f'"present.{name}"')
    text = f"""g (int64[batch,count] ids, int64[batch,total] mask, {past})
        => (float[batch,count,{WORDS}] logits, {present}) {{ {body} }}"""
    return graphs.model(text, opset, **constants)


def _angles():
    return np.arange(256)[:, None] * 100.0 ** -np.linspace(0, 1, DEPTH // 2)


def decoder(style="llama", layers=2):
    """Its embeddings are tied."""
    block = ["n@ = LayerNormalization(x@, gamma)", *map(_HEADS.format, "qkv")]
    block += map(_ROTATED.format, "qk")
    if style != "operator":
        block += [_APPENDED, *map(_REPEATED.format, "kv"), "kk@ = Transpose<perm=[0,1,3,2]>(ka@)"]
    block = " ".join([*block, _ATTENTION[style], _REST])
    body = f"{_MASK} x0 = Gather(table, ids)"
    table, angles = weights(WIDTH, WORDS).T * 4, np.tile(_angles(), 2)
    constants = {
        "table": table,
        "head": table.T,
        "cosines": np.cos(angles),
        "sines": np.sin(angles),
    }
    for at in range(layers):
        body += f" {block} x{at + 1} = Add(down@, first@)".replace("@", f"_{at}")
        body = body.replace(f"x_{at}", f"x{at}").replace(f"._{at}.", f".{at}.")
        sizes = {"q": WIDTH, "k": GROUPS * DEPTH, "v": GROUPS * DEPTH, "o": WIDTH, "u": 160}
        for seed, (name, size) in enumerate(sizes.items(), 9 * at):
            constants[f"w{name}_{at}"] = weights(WIDTH, size, seed=seed)
        constants[f"wd_{at}"] = weights(160, WIDTH, seed=at)
    body += f" normed = LayerNormalization(x{layers}, gamma) logits = MatMul(normed, head)"
    constants |= {"gamma": 1 + weights(WIDTH), "heads": [0, 0, -1, DEPTH], "tokens": [0, 0, WIDTH]}
    constants |= {"i0": 0, "i1": 1, "zero": [0], "two": [2], "last": [-1], "middle": [1, 2]}
    constants |= {"half": [DEPTH // 2], "end": [2**62], "copies": [1, 1, HEADS // GROUPS, 1, 1]}
    constants |= {"all_heads": [0, HEADS, -1, DEPTH], "f0": 0.0, "f4": 4.0, "f05": 0.5}
    constants |= {"lowest": np.finfo("float32").min, "minus_infinity": -np.inf}
    used = {name: x for name, x in constants.items() if name in body}
    return _with_ports(body, layers, used, 23 if style == "operator" else 17)


def in_blocks(name, inputs, outputs, bits=4, block=32, has_zeros=False):
    """The operands of MatMulNBits."""
    rng, blocks = np.random.default_rng([inputs, outputs, bits]), -(-inputs // block)
    spread = 2**bits * inputs**0.5 / 4
    operands = {
        f"{name}_steps": rng.integers(0, 256, (outputs, blocks, block * bits // 8), "uint8"),
        f"{name}_scales": rng.uniform(0.5, 1, (outputs, blocks)) / spread,
    }
    zeros = rng.integers(0, 256, (outputs, -(-blocks * bits // 8)), "uint8")
    return operands | ({f"{name}_zeros": zeros} if has_zeros else {})


def with_microsoft(model):
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model


def genai_decoder(window=-1):
    """As ONNX Runtime GenAI writes it, with a head size that is left symbolic."""
    packed = (HEADS + 2 * GROUPS) * DEPTH

    def product(x, name, outputs):
        sizes = f"K={WIDTH}, N={outputs}, bits=4, block_size=32"
        return f"com.microsoft.MatMulNBits<{sizes}>({x}, {name}_steps, {name}_scales)"

    body = f"""counted = ReduceSum<keepdims=0>(mask, one) less = Sub(counted, one)
        ends = Cast<to=6>(less) length = Shape<start=1>(mask) total = Cast<to=6>(length)
        table = Reshape(head_steps, flat)
        x = com.microsoft.GatherBlockQuantized<bits=4, block_size=32>(table, ids, head_scales)
        qkv = {product("x", "qkv", packed)}
        mixed, present.0.k, present.0.v = com.microsoft.GroupQueryAttention<num_heads={HEADS},
            kv_num_heads={GROUPS}, do_rotary=1, local_window_size={window}>
            (qkv, , , past.0.k, past.0.v, ends, total, cosines, sines)
        logits = {product("mixed", "head", WORDS)}"""
    constants = in_blocks("head", WIDTH, WORDS) | in_blocks("qkv", WIDTH, packed)
    constants["qkv_scales"] *= 8
    constants |= {"cosines": np.cos(_angles()), "sines": np.sin(_angles())}
    model = _with_ports(body, 1, constants | {"one": [1], "flat": [WORDS, -1]}, depth="size")
    model.graph.value_info.append(
        helper.make_tensor_value_info("mixed", 1, ["batch", "count", WIDTH])
    )
    return with_microsoft(model)


def compiled(model, folder, batch=1, **options):
    shapes = {"ids": (batch, tvmprec.Dim(1, 100)), "mask": (batch, tvmprec.Dim(1, 200))}
    options = {"shapes": shapes, "state": STATE, "max_length": 150} | options
    return tvmprec.compile(model, folder / "model.so", **options)


def passage(length, batch=1, seed=0):
    return np.random.default_rng(seed).integers(0, WORDS, (batch, length))


def feed(tokens, start=0, stop=None):
    ids = tokens[:, start:stop]
    return {"ids": ids, "mask": np.ones((len(ids), start + ids.shape[1]), "int64")}


def in_pieces(model, tokens, cuts):
    """The logits of all positions, from a run for each piece."""
    model.reset()
    ends = [0, *cuts, tokens.shape[1]]
    runs = (model.run(feed(tokens, *piece))["logits"] for piece in itertools.pairwise(ends))
    return np.concatenate(list(runs), 1)


class FedBack:
    """ONNX Runtime, with a handle's `run` and `reset`. `start` has the state's first values."""

    def __init__(self, model, start=None, batch=1, outputs=None):
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 3, 1
        self._session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        names = [x.name for x in model.graph.input if x.name.startswith("past.")]
        self._start = start or dict.fromkeys(names, np.zeros((batch, GROUPS, 0, DEPTH), "float32"))
        self._outputs = outputs or {x: x.replace("past", "present") for x in self._start}
        self.reset()

    def reset(self):
        self._state = dict(self._start)

    def run(self, inputs):
        names = [x.name for x in self._session.get_outputs()]
        results = dict(zip(names, self._session.run(None, inputs | self._state), strict=True))
        for name, output in self._outputs.items():
            fed = results.pop(output)
            self._state[name] = fed if fed.size else self._state[name]
        return results
