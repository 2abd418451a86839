"""Lists the signatures and flags of whichever tvmprec is imported."""

import argparse
import inspect
import operator
from unittest import mock

import tvmprec
import tvmprec.cli
import tvmprec.transform

METHODS = (
    *(f"Plan.{name}" for name in ("save", "load", "to_json", "from_json")),
    *(f"Statistics.{name}" for name in ("save", "load", "merge")),
)


def public_names():
    return [*tvmprec.__all__, *(f"transform.{name}" for name in tvmprec.transform.__all__)]


def parameters(name):
    """For each: its position unless it is keyword-only, and its default if it has one."""
    listed = {}
    signature = inspect.signature(operator.attrgetter(name)(tvmprec))
    for at, x in enumerate(signature.parameters.values()):
        listed[x.name] = {} if x.kind is x.KEYWORD_ONLY else {"position": at}
        listed[x.name]["by_name"] = x.kind is not x.POSITIONAL_ONLY
        if x.default is not x.empty:
            listed[x.name]["default"] = repr(x.default)
    return listed


def signatures():
    return {name: parameters(name) for name in (*public_names(), *METHODS) if name != "Error"}


class _Parsing(BaseException):
    """Carries the parser out of the entry point, wherever that builds it."""


def _root_parser():
    def stop(parser, *_, **__):
        raise _Parsing(parser)

    try:
        with mock.patch.object(argparse.ArgumentParser, "parse_known_args", stop):
            tvmprec.cli.main(["--version"])
    except _Parsing as parsing:
        return parsing.args[0]
    raise AssertionError("The command line no longer uses argparse.")


def commands():
    """For each command, each spelling of each flag. Positional arguments go by their number."""
    (group,) = (x for x in _root_parser()._actions if isinstance(x, argparse._SubParsersAction))
    listed = {}
    for command, parser in group.choices.items():
        positionals = [x for x in parser._actions if not x.option_strings]
        listed[command] = {
            flag: {
                "required": x.required,
                "takes_value": x.nargs != 0,
                "repeats": isinstance(x, argparse._AppendAction),
                "default": repr(x.default),
                "choices": list(x.choices or ()),
            }
            for x in parser._actions
            for flag in x.option_strings or [str(positionals.index(x))]
        }
    return listed
