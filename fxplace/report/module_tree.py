"""Dotted module names as a tree."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field


@dataclass(eq=False)
class Branch:
    name: str = ""
    children: dict[str, "Branch"] = field(default_factory=dict)
    """By the last segment of their names, in the order in which they were first named."""

    def names(self) -> Iterator[str]:
        """Its own name, and every name below it."""
        yield self.name
        for child in self.children.values():
            yield from child.names()

    def numbered(self) -> list[str]:
        """The segments that a range such as `0-15` can stand for, in rising order."""
        return sorted(filter(is_index, self.children), key=int)


def grow_tree(modules: Iterable[str]) -> Branch:
    root = Branch()
    for module in filter(None, modules):
        branch, path = root, module.split(".")
        for depth, segment in enumerate(path, start=1):
            if segment not in branch.children:
                branch.children[segment] = Branch(".".join(path[:depth]))
            branch = branch.children[segment]
    return root


def is_index(segment: str) -> bool:
    return segment.isdecimal() and len(segment) <= 9 and str(int(segment)) == segment


def as_range(segments: list[str]) -> str:
    return segments[0] if len(segments) == 1 else f"{segments[0]}-{segments[-1]}"
