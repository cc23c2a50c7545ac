"""Calls of kernels without numba's type dispatch, which can cost more than a short kernel."""

from collections.abc import Callable

import numba

from rtbsim._core.jit import Kernel

_entry_points: dict[Kernel, Callable[..., int]] = {}


def bind_kernel(kernel: Kernel, *example_arguments: object) -> Callable[..., int]:
    """Return the compiled function of `kernel` for the types of `example_arguments`.

    The result checks no types. Every call, after any binding of `kernel`, must pass arrays with
    the dtypes, dimensions and layouts of the first binding's examples.
    """
    if kernel not in _entry_points:
        _entry_points[kernel] = kernel.compile(tuple(map(numba.typeof, example_arguments)))
    return _entry_points[kernel]
