"""Every name, parameter and flag of the release, with its default. There may be more of them."""

import pytest

from tests.release import listing
from tests.release.common import stored_json

SIGNATURES, COMMANDS = stored_json("signatures.json"), stored_json("commands.json")


def test_no_public_name_is_gone():
    assert {"Error", *SIGNATURES} - set(listing.METHODS) <= set(listing.public_names())


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_call_keeps_its_parameters(name):
    parameters = listing.parameters(name)
    for parameter, stored in SIGNATURES[name].items():
        assert stored.items() <= parameters.pop(parameter).items(), parameter
    assert [added for added, traits in parameters.items() if "default" not in traits] == []


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_keeps_its_flags(command):
    flags = listing.commands()[command]
    for flag, stored in COMMANDS[command].items():
        now = flags.pop(flag)
        assert not now["choices"] or set() < set(stored["choices"]) <= set(now["choices"]), flag
        assert now["required"] <= stored["required"] and now["repeats"] >= stored["repeats"], flag
        assert (now["takes_value"], now["default"]) == (stored["takes_value"], stored["default"])
    assert [added for added, traits in flags.items() if traits["required"]] == []
