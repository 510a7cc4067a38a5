"""What can be told of the step from its bytecode."""

import dis
import functools
import itertools
from collections.abc import Iterable
from types import CodeType, FrameType

_BUILDS_TEXT = ("FORMAT_", "CONVERT_VALUE", "BUILD_STRING", "BINARY_OP", "KW_NAMES", "PRECALL")
_SHOWS_TEXT = {"debug", "info", "warning", "error", "critical", "warn", "set_description", "set_postfix_str"}


@functools.lru_cache(maxsize=1024)
def instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


def _from_current(frame: FrameType) -> list[dis.Instruction]:
    """The instruction that is running, and those after it."""
    uses = instructions(frame.f_code)
    return uses[sum(use.offset <= frame.f_lasti for use in uses) - 1 :]


def goes_straight_to_output(frame: FrameType) -> bool:
    """Whether the text that `frame` is making is a part of an argument of `print` or a logger, and nothing else."""
    current, *later = _from_current(frame)
    start, end = _span(current)
    for use in later:
        around = _span(use)
        if around == (start, end) or not (around[0] <= start and end <= around[1]):
            continue
        if use.opname.startswith("CALL"):
            loads = [each for each in _starting_at(frame, around[0]) if _span(each)[1] < around[1]]
            return bool(loads) and (loads[-1].argval in _SHOWS_TEXT if loads[1:] else loads[0].argval == "print")
        if not use.opname.startswith(_BUILDS_TEXT):
            return False
    return False


def percent_format(frame: FrameType) -> str | None:
    """The left side of the `%` that `frame` is running, if that is a string constant or a variable that holds one."""
    current = _from_current(frame)[0]
    loads = _starting_at(frame, _span(current)[0]) if (current.opname, current.argrepr) == ("BINARY_OP", "%") else []
    if len(loads) != 1:
        return None
    value = loads[0].argval
    if loads[0].opname != "LOAD_CONST":
        name = value[0] if isinstance(value, tuple) else value
        value = frame.f_locals.get(name, frame.f_globals.get(name))
    return value if isinstance(value, str) else None


def drops_result(frames: Iterable[FrameType]) -> bool:
    """Whether the result of the call that the first of these frames is making goes unused."""
    for frame in frames:
        following = next(use.opname for use in _from_current(frame)[1:] if use.opname != "CALL")
        if following != "RETURN_VALUE":
            return following == "POP_TOP"
    return False


def stores_under_computed_key(code: CodeType) -> bool:
    pairs = itertools.pairwise(instructions(code))
    return any(use.opname in ("STORE_SUBSCR", "DELETE_SUBSCR") and key.opname != "LOAD_CONST" for key, use in pairs)


@functools.lru_cache(maxsize=1024)
def catches_errors(code: CodeType) -> bool:
    """Whether it has an `except`. A bare one drops the exception first."""
    pairs = itertools.pairwise(use.opname for use in instructions(code))
    return any(name == "CHECK_EXC_MATCH" or (before, name) == ("PUSH_EXC_INFO", "POP_TOP") for before, name in pairs)


def is_inside_try(frame: FrameType) -> bool:
    if not catches_errors(frame.f_code):
        return False
    entries = dis.Bytecode(frame.f_code).exception_entries  # type: ignore[attr-defined]
    return any(entry.start <= frame.f_lasti < entry.end for entry in entries)


def _starting_at(frame: FrameType, start: tuple[int, int]) -> list[dis.Instruction]:
    return [use for use in instructions(frame.f_code) if _span(use)[0] == start and use.opname.startswith("LOAD")]


def _span(use: dis.Instruction) -> tuple[tuple[int, int], tuple[int, int]]:
    line, end_line, column, end_column = (each or 0 for each in use.positions or ())
    return (line, column), (end_line, end_column)


def first_mention(executed: Iterable[CodeType], path: str) -> str:
    """The first of the user's lines that uses the last name in `path`."""
    name = path.partition("[")[0].rpartition(".")[2]
    for code in executed:
        for use in instructions(code):
            if use.argval == name and use.positions and use.positions.lineno:
                return f"{code.co_filename}:{use.positions.lineno}"
    return ""
