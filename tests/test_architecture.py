"""The direction of imports between packages and between files."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

from rtbsim._core.resources import list_bundled_files

ROOT = Path(__file__).parent.parent
LAYERS = [
    {"errors", "units", "columns", "_core"},
    {"auction", "metrics", "stats", "execution", "logs", "models"},
    {"traffic"},
    {"exchange", "strategies"},
    {"pacing"},
    {"config"},
    {"results"},
    {"simulation"},
    {"market"},
    {"studies"},
    {"report"},
    {"cli", "__main__"},
]
LAYER_INDEX = {name: index for index, names in enumerate(LAYERS) for name in names}
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "rtbsim").rglob("*.py")
}


def list_imported_names(path):
    """Return every import in the file, those in functions and under TYPE_CHECKING included."""
    names = []
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return names


def build_import_graph():
    graph = {}
    for module, path in MODULES.items():
        names = list_imported_names(path)
        targets = {name if name in MODULES else name.rpartition(".")[0] for name in names}
        graph[module] = targets & MODULES.keys()
    # The top-level package imports its names lazily, and holds only the version itself.
    graph["rtbsim"] = set()
    return graph


def test_no_import_cycle_between_files():
    try:
        graphlib.TopologicalSorter(build_import_graph()).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" <- ".join(error.args[1]))


def test_no_package_imports_a_higher_layer():
    upward_imports = {
        (module, target)
        for module, targets in build_import_graph().items()
        for target in targets - {"rtbsim"}
        if LAYER_INDEX[target.split(".")[1]] > LAYER_INDEX[module.split(".")[1]]
    }
    assert not upward_imports


def test_only_the_simulation_imports_simpy():
    importers = {
        module.split(".")[1]
        for module, path in MODULES.items()
        if any(name.split(".")[0] == "simpy" for name in list_imported_names(path))
    }
    assert importers == {"simulation"}


def test_bundled_files_use_only_the_public_api():
    private = r"rtbsim\.(exchange|config|simulation|results|execution|traffic|cli|\w+\._|_)"
    for kind in ("agents", "scenarios"):
        for path in list_bundled_files(kind).values():
            assert not [name for name in list_imported_names(path) if re.match(private, name)], path
