"""How the reports spell names, counts and shares."""

OUTSIDE_MODULES = "(outside modules)"


def printable(text: str) -> str:
    """Spell out line breaks, escape codes and the like, so that a user's name stays on its line."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def module_label(module: str) -> str:
    return printable(module) or OUTSIDE_MODULES


def module_phrase(module: str) -> str:
    return f"in module {printable(module)}" if module else "outside any module"


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def percent(share: float) -> str:
    """Never rounds a little down to none, or nearly all up to all."""
    if 0 < share < 0.005:
        return "<1%"
    return ">99%" if 0.995 <= share < 1 - 1e-9 else f"{share:.0%}"
