"""How the tests themselves are laid out."""

import ast
from importlib.util import resolve_name
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TESTS = ROOT / "tests"
# Tests of the repository and of the release, which belong to no one package.
OWN_FOLDERS = {"project", "release"}
# These have no folder, since they are tested through the packages that use them.
TESTED_FROM_ABOVE = {"reporting", "support"}


def imported_names(path):
    """In full, and with what `from` takes, since that may be a module."""
    package = ".".join(path.parent.relative_to(ROOT).parts)
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def test_nothing_imports_a_test_module():
    """What tests share belongs in tests/support."""
    modules = {path.stem for path in TESTS.rglob("test_*.py")} | {"conftest"}
    imports = [
        f"{path.relative_to(ROOT)} imports {name}"
        for path in TESTS.rglob("*.py")
        for name in imported_names(path)
        if modules.intersection(name.split("."))
    ]
    assert imports == []


def test_the_folders_mirror_the_packages():
    packages = {path.parent.name for path in (ROOT / "tvmprec").glob("*/__init__.py")}
    folders = {path.relative_to(TESTS).parts[0] for path in TESTS.rglob("test_*.py")}
    assert folders - OWN_FOLDERS <= packages
    assert packages - TESTED_FROM_ABOVE <= folders


def test_each_folder_of_tests_is_a_package():
    """Or two test modules of one name could not both be collected."""
    folders = {path.parent for path in TESTS.rglob("test_*.py")}
    assert [folder for folder in folders if not (folder / "__init__.py").exists()] == []
