"""Finding scenario and agent files, and calling their functions. The files are trusted code."""

import ast
import contextlib
import importlib.machinery
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rtbsim._core.resources import list_bundled_files
from rtbsim.errors import InputError
from rtbsim.execution.user_modules import (
    find_module_file,
    get_module_file,
    is_user_file,
    resolve_lazy_import,
)


@dataclass(frozen=True)
class Script:
    """A file's path and its source when it was read, so that every worker runs the same code."""

    path: Path
    source: bytes

    @classmethod
    def from_name(cls, name: str | Path, category: str) -> Script:
        """Read the file at the path `name`, or else the bundled file called `name`.

        category: "scenarios" or "agents".
        """
        bundled_files = list_bundled_files(category)
        path = Path(name) if Path(name).is_file() else bundled_files.get(str(name))
        if path is None:
            names = ", ".join(bundled_files)
            raise InputError(f"no file {name}; the bundled {category} are {names}")
        return cls(path.absolute(), path.read_bytes())

    @property
    def name(self) -> str:
        """The file's name without its suffix."""
        return self.path.stem

    @property
    def sources(self) -> list[bytes]:
        """The script's source, followed by that of the sibling files which it imports."""
        paths = [path for paths in self._find_sibling_modules().values() for path in paths]
        return [self.source, *(path.read_bytes() for path in paths)]

    def load_function(self, name: str) -> Callable[..., Any]:
        """Execute the script as a new module, and return its function `name`."""
        module = types.ModuleType(f"_rtbsim_script_{self.name}")
        module.__file__ = str(self.path)
        # From Python 3.15, a traceback through a module without a loader issues a warning.
        loader = importlib.machinery.SourceFileLoader(module.__name__, module.__file__)
        module.__spec__ = importlib.machinery.ModuleSpec(module.__name__, loader)
        with self._allow_sibling_imports(), self._convert_exit_to_error():
            sys.modules[module.__name__] = module  # dataclasses look up their module
            exec(compile(self.source, self.path, "exec", dont_inherit=True), vars(module))
            self._resolve_lazy_imports(module)
        if not callable(function := getattr(module, name, None)):
            hint = ": run it with `rtbsim study`" if hasattr(module, "study") else ""
            raise InputError(f"{self.path.name} defines no function {name}(){hint}")
        return function

    def call_function(self, name: str, /, **parameters: object) -> Any:
        """Execute the script as a new module, and return the result of `name(**parameters)`."""
        function = self.load_function(name)
        signature = inspect.signature(function)
        try:
            signature.bind(**parameters)
        except TypeError as error:
            expected = ", ".join(signature.parameters) or "no parameters"
            raise InputError(f"{self.path.name}: {name}() {error}; it takes {expected}") from None
        with self._convert_exit_to_error():
            return function(**parameters)

    def _resolve_lazy_imports(self, module: types.ModuleType) -> None:
        """Resolve each `lazy import` of `module` and its sibling files, while those are importable.

        One that fails stays lazy, and raises where it is used.
        """
        sibling_names = self._find_sibling_modules().keys()
        resolved: set[types.ModuleType] = set()
        pending = {module}
        while pending:
            for namespace in map(vars, pending):
                for name, value in list(namespace.items()):
                    with contextlib.suppress(ImportError):
                        namespace[name] = resolve_lazy_import(value)
            resolved |= pending
            pending = {
                sibling
                for name, sibling in list(sys.modules.items())
                if name.partition(".")[0] in sibling_names
                and is_user_file(get_module_file(sibling))
                and sibling not in resolved
            }

    @contextlib.contextmanager
    def _convert_exit_to_error(self) -> Iterator[None]:
        """Otherwise the script's exit status would become that of the command."""
        try:
            yield
        except SystemExit as error:
            raise InputError(f"{self.path.name} called sys.exit({error})") from error

    def _find_sibling_modules(self) -> dict[str, list[Path]]:
        """Return the files of each sibling module or package that is imported, transitively."""
        paths_by_name: dict[str, list[Path]] = {}
        sources = [self.source]
        for source in sources:
            for name in sorted(_find_imported_names(source) - paths_by_name.keys()):
                base = self.path.parent / name
                candidates = [base.with_suffix(".py"), *sorted(base.rglob("*.py"))]
                if paths := list(filter(Path.is_file, candidates)):
                    paths_by_name[name] = paths
                    sources += [path.read_bytes() for path in paths]
        return paths_by_name

    @contextlib.contextmanager
    def _allow_sibling_imports(self) -> Iterator[None]:
        """Make sibling files importable in the block, and remove them from `sys.modules` after it.

        They are then pickled by value, and cannot shadow another script's siblings.
        """
        directory = self.path.parent
        for name, paths in self._find_sibling_modules().items():
            origin = find_module_file(name)
            if origin and is_user_file(origin) and not any(map(Path(origin).samefile, paths)):
                raise InputError(
                    f"{self.path.name} would import {origin}, not its sibling {name}: rename one"
                )
        previous_names = set(sys.modules)
        previous_dont_write_bytecode = sys.dont_write_bytecode
        sys.path.append(str(directory))
        sys.dont_write_bytecode = True  # the bytecode cache misses an edit within the same second
        try:
            yield
        finally:
            new_names = set(sys.modules) - previous_names
            sibling_names = {
                name for name in new_names if "." not in name and _is_loaded_from(directory, name)
            }
            for name in new_names:
                if name.partition(".")[0] in sibling_names:
                    del sys.modules[name]
            sys.path.remove(str(directory))
            sys.dont_write_bytecode = previous_dont_write_bytecode


def _find_imported_names(source: bytes) -> set[str]:
    """Return the top-level modules, other than rtbsim, that `source` imports by absolute name."""
    try:
        tree = ast.parse(source)
    except SyntaxError, ValueError:  # reported when the source is executed
        return set()
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names.append(node.module)
    return {name.partition(".")[0] for name in names} - {"rtbsim"}


def _is_loaded_from(directory: Path, module_name: str) -> bool:
    module = sys.modules[module_name]
    locations = getattr(module, "__dict__", {}).get("__path__") or [get_module_file(module)]
    return any(location and Path(location).parent == directory for location in locations)
