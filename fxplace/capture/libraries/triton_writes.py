"""Finds, from its source, the tensors to which a Triton kernel may write. torch's own way needs Triton's compiler."""

import ast
import functools
import inspect
import textwrap
from collections import defaultdict
from collections.abc import Callable
from typing import Any

_GIVE_NO_POINTER = {"load", "dtype", "type", "shape"}
_ONLY_READ = {"load", "to", "cast", "advance", "make_block_ptr", "multiple_of", "max_contiguous", "where", "range"}
"""These cannot write through a pointer that they are given. Any other call is taken to."""


@functools.cache
def written_parameters(kernel: Callable[..., Any]) -> frozenset[str]:
    """A parameter counts unless it, and all that follows from it, only ever reaches a load."""
    parameters = list(inspect.signature(kernel).parameters)
    try:
        nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(kernel)))))
    except (OSError, SyntaxError):
        return frozenset(parameters)
    origins: dict[str, set[str]] = defaultdict(set, {name: {name} for name in parameters})

    def behind(node: ast.AST | None) -> set[str]:
        if (
            node is None
            or _name(node.func if isinstance(node, ast.Call) else node, is_attribute=True) in _GIVE_NO_POINTER
        ):
            return set()
        return origins[node.id] if isinstance(node, ast.Name) else set().union(*map(behind, ast.iter_child_nodes(node)))

    flows = [
        (name.id, getattr(node, "value", None) or getattr(node, "iter", None))
        for node in nodes
        for target in getattr(node, "targets", None) or filter(None, [getattr(node, "target", None)])
        for name in ast.walk(target)
        if isinstance(name, ast.Name)
    ]
    while grown := [(name, found) for name, value in flows if (found := behind(value) - origins[name])]:
        for name, found in grown:
            origins[name] = origins[name] | found
    calls = (node for node in nodes if isinstance(node, ast.Call) and _name(node.func) not in _ONLY_READ)
    return frozenset().union(*(behind(part) for call in calls for part in ast.iter_child_nodes(call)))


def _name(node: ast.AST, is_attribute: bool = False) -> str:
    return node.attr if isinstance(node, ast.Attribute) else "" if is_attribute else getattr(node, "id", "")
