"""Pickling values together with the user's code, so that a worker needs none of their files."""

import annotationlib
import contextlib
import functools
import io
import marshal
import operator
import threading
import types
import typing
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle

from rtbsim.execution.user_modules import (
    LAZY_IMPORT_TYPE,
    get_alias_source,
    is_installed_module,
    is_user_cached_function,
    list_user_modules,
    resolve_lazy_import,
)

type _ReduceValue = tuple[Any, ...]

_REGISTRY_LOCK = threading.Lock()


def pickle_by_value(
    value: object, modules: Sequence[types.ModuleType] | None = None, *, detached: bool = False
) -> bytes:
    """Pickle `value` with the code of the user's functions and classes that it references.

    modules: the user's modules; by default the result of `list_user_modules`.
    detached: whether unpickling creates new classes. Otherwise, in the process that defined a
        class, it overwrites that class's methods, which then lose their module's variables.
    """
    buffer = io.BytesIO()
    with _REGISTRY_LOCK, contextlib.ExitStack() as stack:
        registered_names = cloudpickle.list_registry_pickle_by_value()
        for module in list_user_modules() if modules is None else modules:
            if module.__name__ not in registered_names:
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        _Pickler(buffer, detached).dump(value)
    return buffer.getvalue()


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, detached: bool) -> None:
        super().__init__(file)
        self._is_detached = detached
        self._seen_aliases: set[typing.TypeAliasType] = set()

    def reducer_override(self, value: object) -> _ReduceValue:
        """Reduce the objects that cloudpickle cannot, or reduces incompletely."""
        if type(value) is LAZY_IMPORT_TYPE:
            return operator.getitem, ([resolve_lazy_import(value)], 0)
        if isinstance(value, types.CodeType):  # cloudpickle would drop the name of its file
            return marshal.loads, (marshal.dumps(value),)
        if is_user_cached_function(value):
            return _create_cached_function, (value.__wrapped__, value.cache_parameters())
        if isinstance(value, annotationlib.ForwardRef):  # it references its module's variables
            return annotationlib.ForwardRef, (value.__forward_arg__,)
        if isinstance(value, typing.TypeAliasType) and not is_installed_module(value.__module__):
            return self._reduce_alias(value)
        reduced = super().reducer_override(value)
        if self._is_detached and isinstance(value, type) and reduced is not NotImplemented:
            constructor, arguments, *state = reduced
            if state:  # a class by value, whose tracking id is the second-last argument
                return constructor, (*arguments[:-2], None, arguments[-1]), *state
        return reduced

    def _dynamic_function_reduce(self, function: types.FunctionType) -> _ReduceValue:
        """cloudpickle evaluates annotations, whose names may exist only under TYPE_CHECKING."""
        try:
            function.__annotations__  # noqa: B018
        except Exception:
            function = _copy_with_string_annotations(function)
        return super()._dynamic_function_reduce(function)

    def _reduce_alias(self, alias: typing.TypeAliasType) -> _ReduceValue:
        """A value that is recursive, or cannot be evaluated, is replaced by its source text."""
        value = get_alias_source(alias)
        if alias not in self._seen_aliases:
            self._seen_aliases.add(alias)
            with contextlib.suppress(Exception):
                value = alias.__value__
        return _create_alias, (alias.__name__, value, alias.__type_params__)


def _copy_with_string_annotations(function: types.FunctionType) -> types.FunctionType:
    copy = types.FunctionType(
        function.__code__,
        function.__globals__,
        function.__name__,
        function.__defaults__,
        function.__closure__,
        function.__kwdefaults__,
    )
    for name in ("__qualname__", "__module__", "__doc__", "__dict__"):
        setattr(copy, name, getattr(function, name))
    string_format = annotationlib.Format.STRING
    copy.__annotations__ = annotationlib.get_annotations(function, format=string_format)
    return copy


def _create_alias(
    name: str, value: object, type_params: tuple[typing.TypeVar, ...]
) -> typing.TypeAliasType:
    return typing.TypeAliasType(name, value, type_params=type_params)


def _create_cached_function[T](
    function: Callable[..., T], cache_parameters: dict[str, Any]
) -> Callable[..., T]:
    return functools.lru_cache(**cache_parameters)(function)
