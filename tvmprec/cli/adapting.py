"""The options of `adapt`, and what it prints."""

import statistics
from argparse import ArgumentParser, Namespace

import tvmprec

from ..support.errors import Error
from .commands import data_of, shapes_of

_OPTIONS = (
    *("steps", "batch", "lr", "momentum", "precision", "target", "freeze_statistics", "seed"),
    *("checkpoint", "checkpoint_every", "cache"),
)


def add_options(command: ArgumentParser, data_help: str) -> None:
    add = command.add_argument
    add("-o", "--output", required=True, metavar="OUT.onnx")
    add("--data", required=True, metavar="DATA", help=data_help)
    add("--batch", type=int, metavar="B", help="of all workers together (default: 32)")
    add("--precision", type=str.lower, metavar="P", help="fp32 (default), bf16, fp16 or int8")
    add("--target", metavar="T", help="that int8 weights must suit (default: native)")
    add("--seed", type=int, help="of the samples' order (default: 0)")
    add = command.add_argument_group("fine-tuning").add_argument
    add("--steps", type=int, metavar="N", help="without it, batch norm is re-estimated")
    add("--lr", type=float, metavar="R", help="the learning rate (default: 0.001)")
    add("--momentum", type=float, metavar="M", help="default: 0.9")
    add("--freeze-statistics", action="store_true", help="keep batch norm's means and variances")
    add("--checkpoint", metavar="FILE", help="save to it, and resume from it if it exists")
    add("--checkpoint-every", type=int, metavar="N", help="steps (default: 100)")


def adapt_command(arguments: Namespace) -> None:
    given = {name: value for name in _OPTIONS if (value := getattr(arguments, name)) is not None}
    shapes = shapes_of(arguments)
    if len(shapes) > 1:
        raise Error("--shape gives one input two shapes. Adapt on samples of one shape.")
    result = tvmprec.adapt(
        arguments.model,
        arguments.output,
        data=data_of(arguments, arguments.data),
        shapes=next(iter(shapes), None),
        overrides=dict(arguments.override),
        **given,
    )
    if result.resumed:
        print(f"Resumed after step {result.resumed}")
    if losses := result.losses:
        tenth = max(1, len(losses) // 10)
        first, last = statistics.fmean(losses[:tenth]), statistics.fmean(losses[-tenth:])
        print(f"The loss went from {first:.4g} to {last:.4g} in {len(losses)} steps")
    workers = f" on {result.workers} workers" if result.workers > 1 else ""
    print(
        f"Wrote {result.output}: {len(result.changed)} tensors adapted to "
        f"{result.samples} samples{workers}"
    )
