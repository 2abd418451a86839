"""Makes the files in `stored`, which only release 0.1.0 (commit 93368b2) may write.

From a checkout of the release, on a CPU with AVX2, with this repository at REPO:

    PYTHONPATH=.:REPO python -m tests.release.make_stored
"""

import dataclasses
import json
import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
from onnx import helper, numpy_helper, parser

import tvmprec
from tests.release import listing
from tests.release.common import (
    OVERRIDES,
    SMALL_SHAPES,
    STORED,
    TARGET,
    TRAINING,
    layer_rows,
    run_on_images,
    tiles,
)

RNG = np.random.default_rng(0)


def save_model(name, text, **constants):
    """Nodes are named /OUTPUT, so that a node's name is never also a tensor's."""
    graph = parser.parse_graph(text)
    for node in graph.node:
        node.name = f"/{node.output[0]}"
    for key, value in constants.items():
        array = np.asarray(value)
        array = array.astype("float32") if array.dtype.kind == "f" else array
        graph.initializer.append(numpy_helper.from_array(array, key))
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), name)


def weights(*shape):
    return RNG.normal(size=shape) / np.sqrt(shape[0] if len(shape) <= 2 else np.prod(shape[1:]))


def norm(channels):
    positive = {name: RNG.uniform(0.5, 1.5, channels) for name in ("scale", "variance")}
    return positive | {"shift": weights(channels), "mean": weights(channels)}


def save_small():
    """Quick to compile and to train."""
    save_model(
        "small.onnx",
        """small (float[batch,3,8,8] x) => (float[batch,4] y) {
            stem = Conv<strides=[2,2]>(x, w)
            norm = BatchNormalization(stem, scale, shift, mean, variance)
            active = Relu(norm)  flat = Flatten(active)  y = Gemm(flat, v, bias)
        }""",
        w=weights(8, 3, 2, 2),
        v=weights(128, 4),
        bias=weights(4),
        **norm(8),
    )


def save_mixed():
    """Has the operators from which the compiler derives tensors and layers of its own."""
    projections = " ".join(
        f"{n}m = MatMul(normed, w{n})  {n} = Add({n}m, b{n})  {n}h = Reshape({n}, heads)"
        for n in "qkv"
    )
    save_model(
        "mixed.onnx",
        f"""mixed (float[1,3,8,8] x) => (float[1,4] y) {{
            stem = Conv<pads=[1,1,1,1]>(x, w_stem)
            norm = BatchNormalization(stem, scale, shift, mean, variance)  active = Relu(norm)
            depthwise = Conv<group=8, pads=[1,1,1,1]>(active, w_depthwise, shift)
            point = Conv(depthwise, w_point, mean)  residual = Add(point, active)
            largest = MaxPool<kernel_shape=[2,2], strides=[2,2]>(residual)
            average = AveragePool<kernel_shape=[2,2], strides=[2,2]>(residual)
            joined = Concat<axis=1>(largest, average)
            up = ConvTranspose<strides=[2,2]>(joined, w_up, shift)
            spread = ConvTranspose<strides=[2,2], group=2>(up, w_spread)
            late = Conv<strides=[4,4]>(spread, w_late)
            late_norm = BatchNormalization(late, scale, shift, mean, variance)
            planes = Reshape(late_norm, by_plane)  tokens = Transpose<perm=[0,2,1]>(planes)
            normed = LayerNormalization(tokens, scale, shift)  {projections}
            qt = Transpose<perm=[0,2,1,3]>(qh)  kt = Transpose<perm=[0,2,3,1]>(kh)
            vt = Transpose<perm=[0,2,1,3]>(vh)  raw = MatMul(qt, kt)  scores = Mul(raw, half)
            soft = Softmax(scores)  attended = MatMul(soft, vt)
            back = Transpose<perm=[0,2,1,3]>(attended)  merged = Reshape(back, by_token)
            projected = MatMul(merged, wo)  added = Add(projected, tokens)  flat = Flatten(added)
            hidden = Gemm<transB=1, alpha=0.5>(flat, w_hidden, shift)
            column = Reshape(hidden, upright)  y = Gemm<transA=1>(column, w_head, b_head)
        }}""",
        w_stem=weights(8, 3, 3, 3),
        w_depthwise=weights(8, 1, 3, 3),
        w_point=weights(8, 8, 1, 1),
        w_up=weights(16, 8, 2, 2),
        w_spread=weights(8, 4, 2, 2),
        w_late=weights(8, 8, 1, 1),
        w_hidden=weights(128, 8).T,
        w_head=weights(8, 4),
        b_head=weights(4),
        **{f"w{n}": weights(8, 8) for n in "qkvo"},
        **{f"b{n}": weights(8) for n in "qkv"},
        **norm(8),
        by_plane=[1, 8, 16],
        by_token=[1, 16, 8],
        heads=[1, 16, 2, 4],
        upright=[8, 1],
        half=0.5,
    )


def save_quantized():
    """Its head is in float, so that a plan has something left to decide."""

    def rounded(name, zero):
        grid = f"step, {zero}"
        return (
            f"{name}_q = QuantizeLinear({name}, {grid}) "
            f"{name}_d = DequantizeLinear({name}_q, {grid})"
        )

    save_model(
        "quantized.onnx",
        f"""quantized (float[1,3,8,8] x) => (float[1,4] y) {{
            {rounded("x", "middle")}  w = DequantizeLinear<axis=0>(w_int, w_steps)
            b = DequantizeLinear<axis=0>(b_int, b_steps)
            stem = Conv<strides=[2,2]>(x_d, w, b)  active = Relu(stem)  {rounded("active", "zero")}
            v = DequantizeLinear(v_int, v_step)  body = Conv(active_d, v)
            {rounded("body", "middle")}  residual = Add(body_d, active_d)
            pool = MaxPool<kernel_shape=[2,2]>(residual)  {rounded("pool", "middle")}
            flat = Flatten(pool_d)
            hidden = Gemm(flat, u, shift)
            column = Reshape(hidden, upright)  y = Gemm<transA=1>(column, t)
        }}""",
        step=0.04,
        zero=np.uint8(0),
        middle=np.uint8(120),
        w_int=RNG.integers(-127, 128, (8, 3, 2, 2), "int8"),
        w_steps=(steps := RNG.uniform(0.002, 0.004, 8).astype("float32")),
        b_int=RNG.integers(-999, 999, 8, "int32"),
        b_steps=steps * np.float32(0.04),
        v_int=RNG.integers(-127, 128, (8, 8, 1, 1), "int8"),
        v_step=0.004,
        u=weights(72, 8),
        shift=weights(8),
        t=weights(8, 4),
        upright=[8, 1],
    )


def save_tuned():
    """`wide` is too large for the cache, so it is chained to the depthwise layer that reads it."""
    save_model(
        "tuned.onnx",
        """tuned (float[1,3,8,8] x) => (float[1,32] y) {
            large = Tile(x, repeats)  wide = Conv(large, w_wide)
            chained = Conv<group=128, strides=[2,2], pads=[1,1,1,1]>(wide, w_chained)
            narrow = Conv(chained, w_narrow)
            depthwise = Conv<group=32, pads=[1,1,1,1]>(narrow, w_depthwise)
            point = Conv(depthwise, w_point)  residual = Add(point, narrow)
            pool = MaxPool<kernel_shape=[3,3], strides=[3,3]>(residual)
            last = Conv(pool, w_last)  y = ReduceMean<axes=[2,3], keepdims=0>(last)
        }""",
        repeats=[1, 1, 6, 6],
        w_wide=weights(128, 3, 1, 1),
        w_chained=weights(128, 1, 3, 3),
        w_narrow=weights(32, 128, 1, 1),
        w_depthwise=weights(32, 1, 3, 3),
        w_point=weights(32, 32, 1, 1),
        w_last=weights(32, 32, 1, 1),
    )


def planned(name, scratch, **options):
    """Saves an int8 plan, and gives what it compiles to."""
    options = {"precision": "int8", "calibration": "data.npz", "target": TARGET} | options
    made = tvmprec.compile(f"{name}.onnx", scratch / "planned.so", **options)
    made.plan.save(f"{name}.plan.json")
    return {"layers": layer_rows(made.layers), "y": run_on_images(made.library).tolist()}


def make_library():
    options = {"precision": "int8", "calibration": "data.npz", "target": TARGET}
    made = tvmprec.compile(
        "small.onnx", "small.so", shapes=SMALL_SHAPES, report="small.report.json", **options
    )
    return {
        "layers": layer_rows(made.layers),
        "y": run_on_images("small.so").tolist(),
        "inspected": tvmprec.inspect("small.so"),
        "inspected_model": tvmprec.inspect("small.onnx", shapes=SMALL_SHAPES[0]),
        "compared": dataclasses.asdict(tvmprec.compare("small.onnx", "small.so", "data.npz")),
    }


def make_log(scratch):
    """A real run of `tune`, and then a winner for each workload that is not the rule's tile.

    Those go through the release's own writer, since measuring may well keep the rule's tile, and
    a test could then not tell whether the knobs were read. They carry no times.
    """
    from tvmprec.tuning.lookup import Lookup
    from tvmprec.tuning.records import Log, Record

    def tile(knobs):
        return [getattr(knobs, name, None) for name in ("rows", "pixels", "vectors")]

    def layers(**more):
        return tvmprec.compile("tuned.onnx", scratch / "tuned.so", **options, **more).layers

    options = {"plan": "tuned.plan.json", "target": TARGET, "threads": 1}
    device = tvmprec.tune("tuned.onnx", "logs", 0.4, **options).machine.partition(",")[0]
    with mock.patch.object(Lookup, "__call__", autospec=True, side_effect=Lookup.__call__) as spy:
        by_rule = tiles(layers())
    for space in {call.args[1].workload: call.args[1] for call in spy.call_args_list}.values():
        knobs = next((x for x in space.choices() if tile(x) != tile(space.default)), space.default)
        key = space.workload, space.precision, TARGET, device, 1, space.version
        Log("logs", TARGET).append([Record("kept", *key, vars(knobs), None, None)])
    by_log = tiles(layers(logs="logs"))
    assert [name for name in by_rule if by_log[name] == by_rule[name]] == ["/y"]  # It has one tile.
    return by_log


def make_checkpoint(scratch):
    output, options = scratch / "adapted.onnx", {"data": "data.npz", **TRAINING}
    tvmprec.adapt("small.onnx", output, steps=2, checkpoint="small.checkpoint.npz", **options)
    unbroken = tvmprec.adapt("small.onnx", output, steps=4, **options)
    return {"losses": unbroken.losses, "changed": unbroken.changed}


def write_json(name, document):
    """With a line for each entry of the second level."""

    def block(entries):
        return ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in entries.items())

    blocks = (f" {json.dumps(key)}: {{\n{block(value)}\n }}" for key, value in document.items())
    Path(name).write_text("{\n" + ",\n".join(blocks) + "\n}\n")


def main(scratch):
    Path(".gitignore").write_text("!*.so\n")
    np.savez("data.npz", x=RNG.normal(size=(8, 3, 8, 8)).astype("float32"), label=np.arange(8) % 4)
    for save in (save_small, save_mixed, save_quantized, save_tuned):
        save()
    expected = {}
    for name, overrides in OVERRIDES.items():
        statistics = tvmprec.calibrate(f"{name}.onnx", "data.npz", overrides=overrides)
        statistics.save(f"{name}.statistics.npz")
        expected[name] = planned(name, scratch, calibration=statistics, overrides=overrides)
    expected |= {
        "tuned": planned("tuned", scratch) | {"tiles": make_log(scratch)},
        "small": make_library(),
        "training": make_checkpoint(scratch),
    }
    write_json("expected.json", expected)
    write_json("signatures.json", listing.signatures())
    write_json("commands.json", listing.commands())
    for path in filter(Path.is_file, STORED.rglob("*")):
        for folder in (STORED, scratch.parent, Path(tvmprec.__file__).parent, Path.home()):
            assert os.fsencode(folder) not in path.read_bytes(), f"{path} names {folder}"


if __name__ == "__main__":
    if Path(tvmprec.__file__).resolve().is_relative_to(STORED.parents[2]):
        raise SystemExit("This is today's tvmprec. Start in a checkout of the release.")
    # The tuner's worker must find the release too, from another folder.
    os.environ["PYTHONPATH"] = str(Path(tvmprec.__file__).resolve().parents[1])
    shutil.rmtree(STORED, ignore_errors=True)
    STORED.mkdir()
    os.chdir(STORED)
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
