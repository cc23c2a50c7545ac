"""Every name that the released manual, agents and scenarios show keeps its path and parameters."""

import importlib
import importlib.util
import inspect
import re
from annotationlib import Format
from pathlib import Path

import pytest

ENTRIES = Path(__file__).with_name("released_api.txt").read_text().splitlines()[1:]
MODULE_NAMES = sorted({entry.partition(":")[0] for entry in ENTRIES})


def get_parameters(target):
    """Return the parameters of `target`, and for a class those that its **kwargs pass to a base."""
    signature = inspect.signature(target, annotation_format=Format.STRING)
    parameters = {name: p for name, p in signature.parameters.items() if name != "self"}
    if isinstance(target, type) and any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        inherited = get_parameters(target.__base__)
        return {name: p for name, p in inherited.items() if p.kind is p.KEYWORD_ONLY} | parameters
    return parameters


def check_parameters(target, expected, entry):
    parameters = get_parameters(target)
    positional, _, keyword = (re.findall(r"\w+", part) for part in expected.partition("*"))
    actual = [name for name, p in parameters.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
    assert actual[: len(positional)] == positional, entry
    assert set(keyword) <= set(parameters), entry
    required = {
        name
        for name, p in parameters.items()
        if p.default is p.empty and p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
    }
    assert required <= {*positional, *keyword}, entry


@pytest.mark.parametrize("module_name", MODULE_NAMES)
def test_released_names_keep_their_import_paths_and_parameters(module_name):
    module = importlib.import_module(module_name)
    has_pettingzoo = importlib.util.find_spec("pettingzoo") is not None
    for entry in (entry for entry in ENTRIES if entry.startswith(f"{module_name}:")):
        name, member, parameters = re.fullmatch(r".*:(\w+)\.?(\w*)(\(.*\))?", entry).groups()
        if name == "ParallelBiddingEnv" and not has_pettingzoo:
            continue
        target = getattr(module, name)
        assert name in getattr(module, "__all__", [name]), entry
        if member:
            assert member in {*dir(target), *getattr(target, "__dataclass_fields__", ())}, entry
            target = getattr(target, member, None)
        if parameters:
            check_parameters(target, parameters, entry)
