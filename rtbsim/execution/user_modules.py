"""Distinguishing the user's modules from installed ones, and inspecting them without effects."""

import annotationlib
import functools
import importlib.util
import os
import site
import sys
import sysconfig
import types
import typing
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]
LAZY_IMPORT_TYPE = getattr(types, "LazyImportType", None)  # new in Python 3.15
_CACHED_FUNCTION_TYPE = type(functools.cache(len))


@functools.cache
def _list_installation_prefixes() -> tuple[str, ...]:
    roots = [str(PACKAGE), sysconfig.get_path("stdlib"), *site.getsitepackages()]
    return tuple(os.path.realpath(root) + os.sep for root in roots)


@functools.lru_cache(8192)
def is_installed_path(path: str) -> bool:
    """Return whether `path` is inside rtbsim, the standard library or site-packages."""
    resolved = os.path.realpath(path) + os.sep
    if not {"site-packages", "dist-packages"}.isdisjoint(resolved.split(os.sep)):
        return True
    return resolved.startswith(_list_installation_prefixes())


@functools.cache
def is_user_file(file: str | None) -> bool:
    """Return whether `file` is Python source outside the installed paths."""
    return isinstance(file, str) and file.endswith(".py") and not is_installed_path(file)


@functools.cache
def is_user_code(file_name: str) -> bool:
    """Return whether code with this `co_filename` is from a user's file, notebook or prompt."""
    if file_name.startswith("<"):
        return not file_name.startswith("<frozen")
    return not is_installed_path(file_name)


def is_user_cached_function(
    value: object,
) -> typing.TypeGuard[functools._lru_cache_wrapper[object]]:
    """Return whether `value` is a user's function wrapped by `functools.cache` or `lru_cache`."""
    return isinstance(value, _CACHED_FUNCTION_TYPE) and not is_installed_module(value.__module__)


def is_installed_module(name: str | None) -> bool:
    """Return whether the module `name` is loaded, and is one that any process can import."""
    module = sys.modules.get(name or "")
    return module is not None and name != "__main__" and not is_user_file(get_module_file(module))


def list_user_modules() -> list[types.ModuleType]:
    """Return the loaded modules that come from the user's files."""
    return [
        module
        for name, module in list(sys.modules.items())
        if is_user_file(get_module_file(module)) and module.__name__ == name
    ]


def get_module_file(module: types.ModuleType | None) -> str | None:
    """Return `module.__file__` or None. `getattr` is avoided, since it loads a lazy module."""
    file = getattr(module, "__dict__", {}).get("__file__")
    return file if isinstance(file, str) else None


def find_module_file(name: str) -> str | None:
    """Return the file of the top-level module `name`, without importing it."""
    if name in sys.modules:
        return get_module_file(sys.modules[name])
    return spec.origin if (spec := importlib.util.find_spec(name)) else None


def resolve_lazy_import(value: typing.Any) -> object:
    """Return the target of a `lazy import`, or any other `value` unchanged."""
    return value.resolve() if type(value) is LAZY_IMPORT_TYPE else value


def get_alias_source(alias: typing.TypeAliasType) -> str:
    """Return the right-hand side of a `type` statement as text, without evaluating it."""
    return str(
        annotationlib.call_evaluate_function(alias.evaluate_value, annotationlib.Format.STRING)
    )
