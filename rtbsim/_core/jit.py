"""Decorators that compile kernels with numba on first use, and cache them on disk."""

import contextlib
import functools
import gc
import hashlib
import inspect
import logging
from collections.abc import Callable, Iterator
from numbers import Number
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import llvmlite.binding as llvm
import numba
import numpy as np
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler, CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.extending import _Intrinsic
from numba.core.registry import CPUDispatcher

type Kernel = Any
"""A numba dispatcher. It casts its arguments, so a Python signature would be too strict."""

_TARGET_OPTIONS = {"nopython": True, "error_model": "numpy", "no_cfunc_wrapper": True}


@functools.cache
def _log_compilation_once() -> None:
    logging.getLogger("rtbsim").warning("rtbsim is compiling its loops; later runs will skip this.")


class _KernelLibrary(JITCodeLibrary):
    """LLVM code that is optimised only after its callees are linked in."""

    def _optimize_functions(self, module: llvm.ModuleRef) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        for function in self._final_module.functions:
            if function.linkage == llvm.Linkage.linkonce_odr:  # a callee
                function.linkage = llvm.Linkage.internal  # so that unused arguments are removed
        super()._optimize_final_module()


class _CalleeLibrary(_KernelLibrary):
    """LLVM code that is only linked into kernels, which optimise it and emit its machine code.

    numba would do both for every function, and again at each level of the call tree.
    """

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _KernelCompiler(Compiler):
    """The compiler pipeline, which numba constructs only after a cache miss."""

    def compile_extra(self, function: FunctionType) -> CompileResult:
        _log_compilation_once()
        state = self.state
        state.library = _KernelLibrary(state.targetctx.codegen(), function.__qualname__)
        state.library.enable_object_caching()
        return super().compile_extra(function)


class _CalleeCompiler(Compiler):
    """A pipeline that stops at unoptimised LLVM code."""

    def compile_extra(self, function: FunctionType) -> CompileResult:
        state = self.state
        state.library = _CalleeLibrary(state.targetctx.codegen(), function.__qualname__)
        state.flags.no_compile = True
        result = super().compile_extra(function)
        if not state.flags.forceinline:
            result.library.get_function(result.fndesc.llvm_func_name).add_function_attribute(
                "noinline"
            )
        entry_point = object()  # only a key, by which callers find the implementation
        state.targetctx.insert_user_function(entry_point, result.fndesc, [result.library])
        return result._replace(entry_point=entry_point)


@functools.cache
def _hash_file(path: str) -> bytes:
    return hashlib.sha256(Path(path).read_bytes()).digest()


def _list_names(code: CodeType) -> list[str]:
    """Return the global and attribute names in `code` and in the code nested in it."""
    nested = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return [*code.co_names, *(name for inner in nested for name in _list_names(inner))]


def _iterate_references(function: FunctionType) -> Iterator[object]:
    """Yield what `function` reads from its defaults, closure and globals, or a module in them."""
    names = _list_names(function.__code__)
    yield from function.__defaults__ or ()
    yield from (cell.cell_contents for cell in function.__closure__ or ())
    namespaces = [function.__globals__]
    for namespace in namespaces:
        for value in (namespace[name] for name in names if name in namespace):
            if not isinstance(value, ModuleType):
                yield value
            elif all(vars(value) is not visited for visited in namespaces):
                namespaces.append(vars(value))


def hash_dependencies(root: FunctionType) -> str:
    """Return a hash of all that numba freezes into `root`: its callees' source and constants."""
    digest = hashlib.sha256(_hash_file(__file__))
    functions = [root]
    for function in functions:
        digest.update(_hash_file(function.__code__.co_filename))
        for value in _iterate_references(function):
            if isinstance(value, CPUDispatcher | _Intrinsic):
                if (callee := inspect.unwrap(value)) not in functions:
                    functions.append(callee)
            elif isinstance(value, np.ndarray):
                digest.update(repr((value.dtype, value.shape)).encode() + value.tobytes())
            elif isinstance(value, Number | str | tuple | type | np.dtype | np.generic):
                digest.update(repr((value, getattr(value, "_fields", None))).encode())
    return digest.hexdigest()


class _KernelCache(FunctionCache):
    """A cache whose file names cover a kernel's dependencies; numba checks only its own file."""

    def load_overload(self, signature: object, target_context: object) -> object:
        key = hashlib.sha256(f"{hash_dependencies(self._py_func)} {signature}".encode())
        file_name = f"{self._impl.filename_base}.{key.hexdigest()[:16]}"
        self._cache_file = IndexDataCacheFile(self.cache_path, file_name, source_stamp=None)
        return super().load_overload(signature, target_context)


class _KernelDispatcher(CPUDispatcher):
    """Compiles under `NUMBA_DISABLE_JIT` too: kernels need machine integers and intrinsics."""

    def compile(self, signature: Any) -> Any:
        with global_compiler_lock:
            was_disabled = numba.config.DISABLE_JIT  # type: ignore[attr-defined]
            numba.config.DISABLE_JIT = False  # type: ignore[attr-defined]
            # Compiling allocates many long-lived objects, which the collector would rescan.
            was_collecting = gc.isenabled()
            gc.disable()
            try:
                return super().compile(signature)
            finally:
                if was_collecting:
                    gc.enable()
                numba.config.DISABLE_JIT = was_disabled  # type: ignore[attr-defined]


class _CalleeDispatcher(_KernelDispatcher):
    """A function that kernels can call, and Python cannot."""

    def add_overload(self, result: CompileResult) -> None:
        self.overloads[tuple(result.signature.args)] = result  # type: ignore[attr-defined]

    def __call__(self, *arguments: object) -> None:
        raise TypeError(f"{self.py_func.__qualname__} can be called only from a kernel")


def compile_kernel(function: Callable[..., object], **options: bool) -> Kernel:
    """Compile a function that Python calls, with numba's target `options`."""
    dispatcher: Kernel = _KernelDispatcher(
        function, targetoptions=_TARGET_OPTIONS | options, pipeline_class=_KernelCompiler
    )
    with contextlib.suppress(RuntimeError):  # no writable cache directory: compile in each process
        dispatcher._cache = _KernelCache(function)
    return dispatcher


def compile_loop(function: Callable[..., object]) -> Kernel:
    """Compile a kernel that allocates nothing, and so needs no reference counts on its arrays."""
    return compile_kernel(function, _nrt=False)


def compile_subroutine(function: Callable[..., object], **options: bool) -> Kernel:
    """Compile a function that only kernels call, and that is never inlined.

    Compile time grows faster than a function's size, so this suits a large step or a rare one.
    It may not allocate. `options` are numba's target options.
    """
    target_options = _TARGET_OPTIONS | {"_nrt": False, "no_cpython_wrapper": True} | options
    return _CalleeDispatcher(function, targetoptions=target_options, pipeline_class=_CalleeCompiler)


def compile_inline(function: Callable[..., object]) -> Kernel:
    """Compile a subroutine that is always inlined into its callers."""
    return compile_subroutine(function, forceinline=True)
