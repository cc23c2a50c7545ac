"""A form of code objects that does not depend on comments or line numbers."""

import dis
import functools
import types
import typing

type ImportStatement = tuple[str, tuple[str, ...] | None, int]
"""The name, fromlist and level arguments of `__import__`."""


class Bytecode(typing.NamedTuple):
    """A code object without line numbers. Nested code objects are included."""

    instructions: bytes
    constants: tuple[object, ...]
    global_names: tuple[str, ...]
    imports: tuple[ImportStatement, ...]


@functools.lru_cache(4096)
def parse_bytecode(code: types.CodeType) -> Bytecode:
    """Return the instructions of `code`, and the constants, globals and modules that it uses."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    signature = [code.co_name, code.co_argcount, code.co_kwonlyargcount, code.co_flags]
    instructions = [signature, code.co_varnames, code.co_names, code.co_exceptiontable]
    constants = []
    global_names: list[str] = []
    imports: list[ImportStatement] = []
    for index, step in enumerate(steps):
        if index + 1 < len(steps) and steps[index + 1].argval == "__firstlineno__":
            continue
        is_constant = step.opcode in dis.hasconst
        instructions.append([step.opname, None if is_constant else step.arg])
        if isinstance(step.argval, types.CodeType):
            nested = parse_bytecode(step.argval)
            constants.append((nested.instructions, nested.constants))
            global_names += nested.global_names
            imports += nested.imports
        elif is_constant:
            constants.append(step.argval)
        elif step.opname in ("LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL"):
            global_names.append(step.argval)
        elif step.opname == "IMPORT_NAME":
            fromlist = steps[index - 1].argval
            names = fromlist if isinstance(fromlist, tuple) else None
            imports.append((step.argval, names, steps[index - 2].argval))
    encoded = ascii(instructions).encode()
    return Bytecode(encoded, tuple(constants), tuple(global_names), tuple(imports))
