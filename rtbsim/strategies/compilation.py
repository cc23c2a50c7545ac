"""Compiles a per-auction rule, and detects when a value that numba froze into it has changed."""

import functools
import sys
from collections.abc import Callable
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numba
import numpy as np
from numba.core.dispatcher import Dispatcher
from numba.core.typing import Signature

from rtbsim._core.jit import compile_kernel

_NUMBA_LIBRARIES = {"numba", "numpy", *sys.stdlib_module_names}
"""Packages whose functions numba implements itself."""


class RuleCompiler:
    """Compiles private copies of `rule` and of every helper function that it calls.

    numba freezes globals, closure variables, module attributes and array contents. Each one is
    recorded here, so that the rule is compiled again when one of them changes.
    """

    def __init__(self, rule: Callable[..., float], signature: Signature) -> None:
        self._rule = rule
        self._signature = signature
        self._dispatcher: Dispatcher | None = None
        self._bindings: list[tuple[Callable[[], object], object]] = []
        self._arrays: list[tuple[np.ndarray | np.void, bytes]] = []
        self._helpers: dict[FunctionType, Dispatcher] = {}

    def get_dispatcher(self) -> Dispatcher:
        """Return the rule compiled with the current values of everything that it reads."""
        if self._dispatcher is None or self._is_stale():
            self._dispatcher = None
            self._bindings = []
            self._arrays = []
            self._helpers = {}
            function = self._copy_function(getattr(self._rule, "py_func", self._rule))
            self._dispatcher = self._compile_function(function)
        return self._dispatcher

    def _compile_function(self, function: FunctionType) -> Dispatcher:
        """Cache only this package's rules on disk: a user's file may change while it is loaded."""
        if not (function.__module__ or "").startswith("rtbsim."):
            return numba.njit(self._signature, boundscheck=True)(function)
        dispatcher: Dispatcher = compile_kernel(function, boundscheck=True, no_cfunc_wrapper=False)
        dispatcher.compile(self._signature)
        dispatcher.disable_compile()
        return dispatcher

    def _is_stale(self) -> bool:
        for read_value, frozen in self._bindings:
            value = read_value()
            is_equal_number = type(value) is type(frozen) in (int, float) and value == frozen
            if value is not frozen and not is_equal_number:
                return True
        return any(array.tobytes() != contents for array, contents in self._arrays)

    def _copy_function(self, function: Any, options: dict[str, Any] | None = None) -> Any:
        """Return a copy of `function` with frozen values; jitted if `options` is given."""
        names = _collect_names(function.__code__)
        namespace = dict(function.__globals__)
        cells = tuple(CellType() for _ in function.__closure__ or ())
        copied = FunctionType(function.__code__, namespace, None, function.__defaults__, cells)
        if options is not None:  # registered first, since a helper may be recursive
            self._helpers[function] = numba.jit(**options)(copied)
        for attribute in ("__code__", "__defaults__"):
            self._freeze_binding(functools.partial(getattr, function, attribute), set())
        for name in names & namespace.keys():
            read_global = functools.partial(function.__globals__.get, name)
            namespace[name] = self._freeze_binding(read_global, names)
        for cell, original in zip(cells, function.__closure__ or (), strict=True):
            read_cell = functools.partial(getattr, original, "cell_contents")
            cell.cell_contents = self._freeze_binding(read_cell, names)
        return copied if options is None else self._helpers[function]

    def _freeze_binding(self, read_value: Callable[[], object], names: set[str]) -> object:
        value = read_value()
        self._bindings.append((read_value, value))
        return self._freeze_value(value, names)

    def _freeze_value(self, value: Any, names: set[str]) -> object:
        """Return what the compiled code reads in place of `value`; `names` are its attributes."""
        if isinstance(value, np.ndarray | np.void):
            self._arrays.append((value, value.tobytes()))
            return value.copy()
        if isinstance(value, tuple):
            items = [self._freeze_value(item, names) for item in value]
            return getattr(type(value), "_make", tuple)(items)
        if isinstance(value, ModuleType) and not _is_numba_library(value.__name__):
            module = ModuleType(value.__name__)
            for name in names & vars(value).keys():
                read_attribute = functools.partial(vars(value).get, name)
                setattr(module, name, self._freeze_binding(read_attribute, names - {name}))
            return module
        function = value.py_func if numba.extending.is_jitted(value) else value
        if isinstance(function, FunctionType) and not _is_numba_library(function.__module__):
            options = getattr(value, "targetoptions", {"boundscheck": True})
            return self._helpers.get(function) or self._copy_function(function, options)
        return value


def _is_numba_library(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] in _NUMBA_LIBRARIES


def _collect_names(code: CodeType) -> set[str]:
    """Return the global and attribute names in `code`, including its nested functions."""
    nested = (_collect_names(item) for item in code.co_consts if isinstance(item, CodeType))
    return set(code.co_names).union(*nested)
