"""Reads from a function's bytecode what each of its lines names, and whether it stores anything."""

import dis
import functools
from dataclasses import dataclass, field
from types import CodeType

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_STORES = ("STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL", "DELETE_GLOBAL")


@dataclass
class Line:
    """What one line of a function names."""

    variables: set[str] = field(default_factory=set)
    global_names: set[str] = field(default_factory=set)
    attributes: set[str] = field(default_factory=set)
    modules: set[str] = field(default_factory=set)
    """Those that it imports."""
    stored: str = ""
    """An attribute, or a variable outside the function, that it sets or deletes."""


@functools.cache
def lines_of(code: CodeType) -> dict[int | None, Line]:
    lines: dict[int | None, Line] = {}
    line = Line()
    for instruction in dis.get_instructions(code):
        operation, name = instruction.opname, instruction.argval
        number = instruction.positions.lineno if instruction.positions else None
        if operation in _ATTRIBUTE_LOADS:  # a chain of them may go on below the line that names its object
            line.attributes.add(name)
            lines.setdefault(number, line).attributes.add(name)
            continue
        if operation == "EXTENDED_ARG":
            continue
        line = lines.setdefault(number, Line())
        if operation in _STORES or (operation in ("STORE_DEREF", "DELETE_DEREF") and name in code.co_freevars):
            line.stored = name
        elif operation in ("LOAD_GLOBAL", "LOAD_NAME"):
            line.global_names.add(name)
        elif operation == "IMPORT_NAME":
            line.modules.add(name)
        elif "LOAD" in operation and instruction.opcode in (*dis.haslocal, *dis.hasfree):
            line.variables.update(name if isinstance(name, tuple) else [name])
        elif isinstance(name, CodeType):  # a comprehension's line begins before its variable is set
            line.attributes.update(*(inner.attributes for inner in lines_of(name).values()))
    return lines


@functools.cache
def has_try(code: CodeType) -> bool:
    """Whether the function has a `try` statement. A `with` handles exceptions too, and doesn't count."""
    operations = [instruction.opname for instruction in dis.get_instructions(code)]
    return operations.count("PUSH_EXC_INFO") > operations.count("WITH_EXCEPT_START")
