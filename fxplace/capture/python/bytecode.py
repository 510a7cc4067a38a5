"""What can be told of the step from its bytecode."""

import dis
from collections.abc import Iterable
from types import CodeType, FrameType

_BUILDS_TEXT = ("FORMAT_", "CONVERT_VALUE", "BUILD_STRING", "BINARY_OP", "KW_NAMES", "PRECALL")


def goes_straight_to_print(frame: FrameType) -> bool:
    """Whether the text that `frame` is making is an argument of `print`, or a part of one, and nothing else."""
    uses = [use for use in dis.get_instructions(frame.f_code) if use.positions and None not in use.positions]
    current = max((use for use in uses if use.offset <= frame.f_lasti), key=lambda use: use.offset, default=None)
    if current is None:
        return False
    start, end = _span(current)
    for use in uses:
        around = _span(use)
        if use.offset <= current.offset or around == (start, end) or not (around[0] <= start and end <= around[1]):
            continue
        if use.opname.startswith("CALL"):
            callee = next((each for each in uses if _span(each)[0] == around[0] and each.opname == "LOAD_GLOBAL"), None)
            return callee is not None and callee.argval == "print"
        if not use.opname.startswith(_BUILDS_TEXT):
            return False
    return False


def _span(use: dis.Instruction) -> tuple[tuple[int, int], tuple[int, int]]:
    line, end_line, column, end_column = (each or 0 for each in use.positions or ())
    return (line, column), (end_line, end_column)


def first_mention(executed: Iterable[CodeType], path: str) -> str:
    """The first of the user's lines that uses the last name in `path`."""
    name = path.partition("[")[0].rpartition(".")[2]
    for code in executed:
        for use in dis.get_instructions(code):
            if use.argval == name and use.positions and use.positions.lineno:
                return f"{code.co_filename}:{use.positions.lineno}"
    return ""
