"""Digests of a value's data and code, which are the same in every process.

Pickles are unsuitable: they vary with object identity and hash order, and name an imported function
without its code. Source files are too: they omit the values of variables, and change with comments.
"""

import annotationlib
import copyreg
import functools
import hashlib
import os
import sys
import threading
import types
import typing
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np
import polars as pl
from numba.core.dispatcher import Dispatcher

from rtbsim.execution.bytecode import parse_bytecode
from rtbsim.execution.user_modules import (
    find_module_file,
    get_alias_source,
    get_module_file,
    is_installed_module,
    is_user_file,
    resolve_lazy_import,
)

SCALAR_TYPES = frozenset({type(None), bool, int, float, complex, str, type(...)})
CYCLE_DIGEST = b"cycle"
_LOCK_TYPES = (type(threading.Lock()), type(threading.RLock()))
_WEAK_CONTAINER_TYPES = (weakref.WeakKeyDictionary, weakref.WeakValueDictionary, weakref.WeakSet)
# Line numbers, caches and annotations. A dataclass's default `__doc__` can hold memory addresses.
_IGNORED_CLASS_ATTRIBUTES = {
    *("__dict__", "__weakref__", "__module__", "__slotnames__", "__doc__", "__firstlineno__"),
    *("__annotations__", "__annotations_cache__", "__annotate_func__", "__annotate__"),
    "__classdictcell__",
    *("__dataclass_fields__", "__dataclass_params__", "_abc_impl", "_value2member_map_"),
}


class ObjectHasher:
    """Hashes object graphs. An object that several graphs share is read once."""

    def __init__(self) -> None:
        # By id. Each object is referenced here, so that its id is not reused.
        self._digests: dict[int, tuple[object, bytes]] = {}
        self._found_cycle = False

    def compute_digest(self, value: object) -> bytes:
        """Return the SHA-256 digest of `value` and of every object that it references."""
        if type(value) in SCALAR_TYPES:
            return hashlib.sha256(ascii(value).encode()).digest()
        if type(value) is bytes:
            return hashlib.sha256(b"bytes:" + value).digest()
        if id(value) not in self._digests:
            self._digests[id(value)] = value, CYCLE_DIGEST
            total = hashlib.sha256(type(value).__qualname__.encode())
            for component in self._get_components(value):
                total.update(self.compute_digest(component))
            self._digests[id(value)] = value, total.digest()
        digest = self._digests[id(value)][1]
        self._found_cycle |= digest == CYCLE_DIGEST
        return digest

    def _get_components(self, value: Any) -> Iterable[object]:
        if type(value) in (list, tuple):
            return self._get_sequence_components(value)
        if type(value) in (set, frozenset):
            return sorted(map(self.compute_digest, value))
        if type(value) in (dict, types.MappingProxyType):
            return self._get_sequence_components([part for item in value.items() for part in item])
        if (resolved := resolve_lazy_import(value)) is not value:
            return [resolved]
        if get_components := _find_component_getter(type(value)):  # type: ignore[arg-type]
            return get_components(value)
        return _get_torch_components(value) or _reduce_object(value)

    def _get_sequence_components(self, items: Sequence[object]) -> Iterable[object]:
        is_flat = SCALAR_TYPES.issuperset(map(type, items))
        return [b"scalars", ascii(items).encode()] if is_flat else items


def _get_library_version(module_name: str) -> str:
    package = sys.modules.get(module_name.partition(".")[0])
    return str(getattr(package, "__dict__", {}).get("__version__"))


def _get_installed_name(value: types.FunctionType | type) -> list[object] | None:
    """Return the name of a function or class that any process can import, or None."""
    module_name = value.__module__ or ""
    if not is_installed_module(module_name):
        return None
    resolved: object = sys.modules[module_name]
    for name in value.__qualname__.split("."):
        resolved = getattr(resolved, name, None)
    if resolved is value or (module_name == "builtins" and isinstance(value, type)):
        return [module_name, value.__qualname__, _get_library_version(module_name)]
    return None


def _get_torch_components(value: object) -> list[object] | None:
    if (torch := sys.modules.get("torch")) is None:
        return None
    if isinstance(value, torch.Tensor):
        if torch.nn.parameter.is_lazy(value):
            return [str(value.dtype)]
        content = value.detach().cpu().to_dense().contiguous().flatten().view(torch.uint8)
        return [str(value.dtype), tuple(value.shape), value.requires_grad, content.numpy()]
    # Hook ids come from a process-wide counter.
    if isinstance(value, torch.utils.hooks.RemovableHandle):
        return [type(value)]
    if isinstance(value, torch.nn.Module):
        state = {
            name: list(item.values()) if "_hooks" in name and isinstance(item, dict) else item
            for name, item in vars(value).items()
        }
        return [type(value), state]
    return None


def _reduce_object(value: object) -> list[object]:
    """Return what pickle would store. Raises, usually TypeError, for an unpicklable `value`."""
    if isinstance(value, _WEAK_CONTAINER_TYPES):
        raise TypeError(f"a {type(value).__name__} changes with garbage collection")
    reducer = copyreg.dispatch_table.get(type(value))
    reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return [reduced, getattr(value, "__wrapped__", None)]
    components = [list(part) if isinstance(part, Iterator) else part for part in reduced]
    # A library's cached property follows from its other attributes. A user's may hold file data.
    if len(components) > 2 and type(components[2]) is dict:
        components[2] = {
            name: item
            for name, item in components[2].items()
            if not _is_library_cache(type(value), name)
        }
    return components


def _is_library_cache(cls: type, name: str) -> bool:
    attribute = getattr(cls, str(name), None)
    return isinstance(attribute, functools.cached_property) and is_installed_module(
        attribute.__module__
    )


def _get_function_components(function: types.FunctionType) -> list[object]:
    if installed_name := _get_installed_name(function):
        return installed_name
    bytecode = parse_bytecode(function.__code__)
    scope = function.__globals__
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return [
        bytecode.instructions,
        list(bytecode.constants),
        list(function.__defaults__ or ()),
        function.__kwdefaults__,
        vars(function),
        {name: cell.cell_contents for name, cell in cells if cell != types.CellType()},
        {name: resolve_lazy_import(scope[name]) for name in bytecode.global_names if name in scope},
        [_import_user_module(scope, *statement) for statement in bytecode.imports],
    ]


def _import_user_module(
    scope: dict[str, Any], name: str, fromlist: tuple[str, ...] | None, level: int
) -> types.ModuleType | None:
    """Execute an import statement of a function's body, unless it imports an installed module."""
    package = scope.get("__package__") if level else name
    top_level_name = (package or "").partition(".")[0]
    if not top_level_name or not is_user_file(find_module_file(top_level_name)):
        return None
    try:
        return __import__(name, scope, None, fromlist or (), level)
    except SystemExit as error:
        raise ImportError(f"importing {name} called sys.exit({error})") from error


def _get_module_components(module: types.ModuleType) -> list[object]:
    is_namespace_package = get_module_file(module) is None and "__path__" in vars(module)
    if not (is_namespace_package or is_user_file(get_module_file(module))):
        return [module.__name__, _get_library_version(module.__name__)]
    variables = [item for item in vars(module).items() if not item[0].startswith("__")]
    return [{name: resolve_lazy_import(value) for name, value in variables}]


def _get_class_components(cls: type) -> list[object]:
    if installed_name := _get_installed_name(cls):
        return installed_name
    names = sorted(vars(cls).keys() - _IGNORED_CLASS_ATTRIBUTES)
    return [cls.__name__, cls.__bases__, {name: vars(cls)[name] for name in names}]


def _get_array_components(array: np.ndarray) -> list[object]:
    content = array.tolist() if array.dtype.hasobject else array.tobytes()
    return [str(array.dtype), array.shape, content]


def _get_frame_components(frame: pl.DataFrame | pl.LazyFrame) -> list[object]:
    """Every row is read: a scanned file may have changed under the same name."""
    plain = frame.with_columns(pl.selectors.categorical().cast(pl.String))
    total = hashlib.sha256()
    for batch in plain.collect_batches() if isinstance(plain, pl.LazyFrame) else [plain]:
        total.update(batch.hash_rows().to_numpy().tobytes() if batch.width else b"")
    return [str(frame.collect_schema()), total.digest()]


@functools.lru_cache(1024)
def _find_component_getter(cls: type) -> Callable[[Any], Iterable[object]] | None:
    return next((getter for base, getter in _COMPONENT_GETTERS if issubclass(cls, base)), None)


_COMPONENT_GETTERS: list[tuple[Any, Callable[[Any], Iterable[object]]]] = [
    (types.FunctionType, _get_function_components),
    (type, _get_class_components),
    (types.ModuleType, _get_module_components),
    (types.CodeType, lambda code: parse_bytecode(code)[:2]),
    (types.MethodType, lambda method: [method.__func__, method.__self__]),
    (staticmethod | classmethod, lambda method: [method.__func__]),
    (property, lambda field: [field.fget, field.fset]),
    (functools.cached_property, lambda field: [field.func]),
    (functools.partial, lambda call: [call.func, call.args, call.keywords, vars(call)]),
    (typing.TypeAliasType, lambda alias: [get_alias_source(alias)]),
    (annotationlib.ForwardRef, lambda reference: [reference.__forward_arg__]),
    (Dispatcher, lambda compiled: _get_installed_name(compiled) or [compiled.py_func]),
    (PurePath, lambda path: [[os.fspath(path)]]),
    (type({}.keys()) | type({}.values()) | type({}.items()), list),
    (_LOCK_TYPES, lambda lock: []),
    (np.ndarray, _get_array_components),
    (pl.DataFrame | pl.LazyFrame, _get_frame_components),
    (pl.Series, lambda series: _get_frame_components(series.to_frame())),
]
