"""A Relax module of your own, through tvmprec's passes and then TVM's stock build and VM."""

import numpy as np
import tvm
from tvm import relax

from tvmprec import transform

SHAPE = (1, 3, 16, 16)


def network(rng: np.random.Generator) -> tvm.IRModule:
    def weights(*shape: int) -> tvm.ir.Expr:
        return relax.const(rng.uniform(-0.3, 0.3, shape).astype("float32"))

    builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType(SHAPE, "float32"))
    with builder.function("main", [x]):
        y = builder.emit(relax.op.nn.conv2d(x, weights(8, 3, 3, 3)), "stem")
        y = builder.emit(relax.op.nn.conv2d(relax.op.nn.relu(y), weights(8, 8, 3, 3)), "body")
        y = relax.op.reshape(builder.emit(relax.op.nn.relu(y)), (1, 1152))
        builder.emit_func_output(builder.emit(relax.op.linear(y, weights(10, 1152)), "head"))
    return builder.get()


def run(module: tvm.IRModule, x: np.ndarray) -> np.ndarray:
    machine = relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())
    return machine["main"](tvm.runtime.tensor(x)).numpy()


def main() -> None:
    rng, overrides = np.random.default_rng(0), {"stem": "fp16"}
    module = network(rng)
    x, *samples = rng.normal(size=(17, *SHAPE)).astype("float32")

    simplified = transform.Simplify("int8", overrides)(module)
    plan = transform.make_plan(
        simplified, "int8", calibration=[{"x": sample} for sample in samples], overrides=overrides
    )
    passes = tvm.transform.Sequential([transform.LowerPrecision(plan), transform.ChannelsLast()])

    got, want = run(passes(simplified), x), run(module, x)
    for name, layer in plan.layers.items():
        print(name, layer.precision)
    print(f"error {np.linalg.norm(got - want) / np.linalg.norm(want):.4f}")


if __name__ == "__main__":
    main()
