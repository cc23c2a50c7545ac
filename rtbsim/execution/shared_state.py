"""Finding the objects that several runs share, and refusing a run that modifies one.

In one process the next run would see the modification. On workers each run has a fresh copy, so a
shared random generator would repeat its noise in every replication.
"""

import collections
import contextlib
import functools
import io
import itertools
from collections.abc import Iterable, Iterator, Sequence

import polars as pl

from rtbsim.errors import InputError
from rtbsim.execution.object_hashing import SCALAR_TYPES, ObjectHasher
from rtbsim.execution.user_modules import is_installed_module, is_user_cached_function

_ERROR_SUFFIX = (
    "so results would depend on the order of the runs and on the number of workers. Keep state in "
    "the pacer, strategy, model or process that uses it, draw noise from requests.random, and "
    "cache with functools.cache or functools.cached_property"
)


class _StateHasher(ObjectHasher):
    """Skips the rows of frames, which are immutable in practice, and unpicklable objects."""

    def _get_components(self, value: object) -> Iterable[object]:
        if isinstance(value, pl.DataFrame | pl.LazyFrame):
            return []
        try:
            return super()._get_components(value)
        except Exception:  # reducing an object runs arbitrary code
            return self._get_unpicklable_components(value)

    def _get_unpicklable_components(self, value: object) -> list[object]:
        return []


class TaskAnalyzer(_StateHasher):
    """Finds what each of `tasks` shares with another.

    shared_objects: for each task, the outermost objects that another task also references.
    seeds: for each task, a distinct 32-bit seed that depends on its content and not on its index.
    """

    def __init__(self, tasks: Sequence[object]) -> None:
        super().__init__()
        self._first_task_indices: dict[int, int] = {}
        self._shared: list[dict[int, object]] = [{} for _ in tasks]
        self.seeds: list[int] = []
        occurrences: collections.Counter[bytes] = collections.Counter()
        for self._task_index, task in enumerate(tasks):
            digest = b""
            with contextlib.suppress(RecursionError):
                digest = self.compute_digest(task)
            occurrences[digest] += 1
            self.seeds.append((int.from_bytes(digest[:4]) + occurrences[digest]) % 2**32)
        self.shared_objects = [list(objects.values()) for objects in self._shared]

    def compute_digest(self, value: object) -> bytes:
        """Return the digest of `value`, and record it if an earlier task references it."""
        if type(value) not in SCALAR_TYPES and type(value) is not bytes:
            first_index = self._first_task_indices.setdefault(id(value), self._task_index)
            if first_index != self._task_index:
                self._shared[first_index][id(value)] = value
                self._shared[self._task_index][id(value)] = value
        return super().compute_digest(value)


class _Snapshot(_StateHasher):
    """The state of `value`, and the name and state of each variable and attribute in it."""

    def __init__(self, value: object) -> None:
        super().__init__()
        self.variables: list[tuple[tuple[str, ...], bytes]] = []
        self.iterators: list[tuple[str, ...]] = []
        self.cached_functions: list[functools._lru_cache_wrapper[object]] = []
        self.unset_properties: list[tuple[object, str]] = []
        self._names: tuple[str, ...] = ()
        self.digest = None
        with contextlib.suppress(RecursionError):
            self.digest = self.compute_digest(value)

    def _get_components(self, value: object) -> Iterable[object]:
        if type(value) is dict and len(value) < 1000:
            return [self._encode_variables(value)]
        if is_user_cached_function(value):
            self.cached_functions.append(value)
        for name in _list_user_cached_properties(type(value)):  # type: ignore[arg-type]
            if name not in vars(value):
                self.unset_properties.append((value, name))
        return super()._get_components(value)

    def _encode_variables(self, variables: dict[object, object]) -> bytes:
        outer_names = self._names
        parts: list[bytes] = []
        for name, value in list(variables.items()):
            self._names = (*outer_names, name) if isinstance(name, str) else outer_names
            state = self._encode_state(value)
            self.variables.append((self._names, state))
            parts += (self._encode_state(name), state)
        self._names = outer_names
        return b"\0".join(parts)

    def _encode_state(self, value: object) -> bytes:
        """Most variables are scalars, whose text is faster to compare than to hash."""
        return ascii(value).encode() if type(value) in SCALAR_TYPES else self.compute_digest(value)

    def _get_unpicklable_components(self, value: object) -> list[object]:
        if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            self.iterators.append((*self._names, f"<{type(value).__name__}>"))
        return []


@functools.lru_cache(1024)
def _list_user_cached_properties(cls: type) -> list[str]:
    return [
        name
        for base in cls.__mro__
        for name, attribute in vars(base).items()
        if isinstance(attribute, functools.cached_property)
        and not is_installed_module(base.__module__)
    ]


@contextlib.contextmanager
def protect_state(
    shared_objects: Sequence[object], *, allow_changes: bool = False
) -> Iterator[None]:
    """Raise InputError if the block modifies `shared_objects`, unless `allow_changes`.

    The block starts with the user's `functools.cache` functions empty, as on a worker, and the
    user's cached properties that it computes are discarded.
    """
    before = _Snapshot(shared_objects)
    if before.iterators and not allow_changes:
        raise InputError(
            f"runs share the iterator {'.'.join(before.iterators[0])}, {_ERROR_SUFFIX}"
        )
    for function in before.cached_functions:
        function.cache_clear()
    try:
        yield
    finally:
        for owner, name in before.unset_properties:
            vars(owner).pop(name, None)
    if allow_changes or (after := _Snapshot(shared_objects)).digest == before.digest:
        return
    pairs = itertools.zip_longest(before.variables, after.variables)
    names = next(((new or old)[0] for old, new in pairs if old != new), ())
    variable = ".".join(names) or "an object"
    raise InputError(f"a run modified {variable}, which other runs share, {_ERROR_SUFFIX}")
